"""From logits to each token's experts and weights. A token stays in one warp, so no reduction needs shared memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...routing import Gating, Routing
from .launch import launch
from .pdl import await_previous, chained, release_next

# Scores are ranked as integers, whose maximum over a warp is one instruction. These three lie below -inf.
ABSENT = tl.constexpr(-(2**31))  # padding, or chosen already
DROPPED = tl.constexpr(-(2**31) + 1)  # in a group that lost
NOT_A_NUMBER = tl.constexpr(-(2**31) + 2)

# A warp per token answers soonest. From this many tokens on, it is the total work that counts, and tokens share a warp.
CROWD = 2048


class Strided(NamedTuple):
    """A matrix as a kernel takes it. A vector is one row, repeated."""

    data: torch.Tensor
    row_stride: int
    column_stride: int


class Gate(NamedTuple):
    """A `Gating` as a kernel takes it, and the contiguous [T, K] results."""

    logits: Strided
    choice_bias: Strided | None
    given_ids: Strided | None
    expert_scale: Strided | None
    ids: torch.Tensor
    weights: torch.Tensor


def strided(tensor: torch.Tensor) -> Strided:
    strides = tensor.stride()
    return Strided(tensor, *strides) if len(strides) == 2 else Strided(tensor, 0, *strides)


def gate_of(gating: Gating) -> Gate:
    logits, router, bias, given_ids, scale = gating
    shape = (logits.shape[0], router.top_k)
    return Gate(
        strided(logits),
        None if bias is None else strided(bias),
        None if given_ids is None else strided(given_ids),
        None if scale is None else strided(scale),
        logits.new_empty(shape, dtype=torch.int32),
        logits.new_empty(shape, dtype=torch.float32),
    )


def power_of_two(n: int) -> int:
    """The least one that is at least n. Triton's own takes microseconds on the host."""
    return 1 << (n - 1).bit_length()


def whole_warps(size: int, groups: int = 1) -> int:
    """The columns of a tile that holds `size` values: each group is padded to a power of two, and so is the row."""
    return max(32, 1 << ((groups - 1).bit_length() + (size // groups - 1).bit_length()))


def tokens_per_warp(experts: int, groups: int = 1, most: int = 4) -> int:
    """As many as leave a thread at most 32 scores."""
    return max(1, min(most, 1024 // whole_warps(experts, groups)))


padded = triton.constexpr_function(power_of_two)
width = triton.constexpr_function(whole_warps)


@triton.constexpr_function
def log2(power: int) -> int:
    return power.bit_length() - 1


@triton.constexpr_function
def is_short(pointer: tl.pointer_type) -> bool:
    return pointer.element_ty.primitive_bitwidth == 16


@triton.jit
def address(matrix: Strided, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix.data + row.to(tl.int64) * matrix.row_stride + column.to(tl.int64) * matrix.column_stride


@triton.jit
def _load_strips(
    matrix: Strided, token: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """[rows, 32, strips]: the 32 columns from FIRST on, then those from FIRST + STEP on, and so forth."""
    if width(E, GROUPS) > STEP:
        even = _load_strips(matrix, token, E, GROUPS, FIRST, 2 * STEP)
        return tl.interleave(even, _load_strips(matrix, token, E, GROUPS, FIRST + STEP, 2 * STEP))
    else:
        SIZE: tl.constexpr = E // GROUPS
        column = FIRST + tl.arange(0, 32)[None, :]
        group, member = column // padded(SIZE), column % padded(SIZE)
        present = (group < GROUPS) & (member < SIZE)
        strip = tl.load(address(matrix, token[:, None], group * SIZE + member), present, -float("inf"))
        return strip.to(tl.float32).reshape(token.shape[0], 32, 1)


@triton.jit
def load_rows(matrix: Strided, token: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """Rows `token` of a [T, E] matrix, as an fp32 tile whose padding is -inf.

    Loaded at once, a row would be spread over several warps. Narrow strips keep it in one, or in a part of one
    if the program has more rows than warps.
    """
    return _load_strips(matrix, token, E, GROUPS, 0, 32).permute(0, 2, 1).reshape(token.shape[0], width(E, GROUPS))


@triton.jit
def load_slots(matrix: Strided, token: tl.tensor, ids: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Columns `ids` of rows `token`, in fp32, or -inf. Loaded as a matrix, a row would be spread over the warps."""
    values = tl.load(address(matrix, token[:, None], ids).reshape(ids.numel), valid.reshape(ids.numel), -float("inf"))
    return values.to(tl.float32).reshape(ids.shape)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + u) is summed as 2 atanh(u / (2 + u)), which keeps its precision where 1 + u would round to 1."""
    u = tl.exp(-tl.abs(x))
    s = u / (2 + u)
    series = tl.zeros_like(s)
    for power in tl.static_range(13, 0, -2):
        series = series * (s * s) + 2 / power
    return tl.where(x > 0, x, 0.0) + s * series


@triton.jit
def _sum_rows(values: tl.tensor) -> tl.tensor:
    """In a fixed order, so that a token's weights do not depend on how many threads share it."""
    for _ in tl.static_range(log2(values.shape[1])):
        values = tl.sum(values.reshape(values.shape[0], 2, values.shape[1] // 2), 1)
    return values


@triton.jit
def softmax(logits: tl.tensor, row: tl.tensor) -> tl.tensor:
    peak = _from_order(tl.max(_to_order(row), 1, keep_dims=True))
    return tl.exp(logits - peak) / _sum_rows(tl.exp(row - peak))


@triton.jit
def _score(logits: tl.tensor, row: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """The scores of some `logits` of `row`."""
    if ROUTER.score == "softmax":
        return softmax(logits, row)
    elif ROUTER.score == "sigmoid":
        return tl.sigmoid(logits)
    else:
        return tl.sqrt(softplus(logits))


@triton.jit
def _to_order(value: tl.tensor) -> tl.tensor:
    """Integers that compare as the floats do, with -0 equal to 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, NOT_A_NUMBER, tl.where(bits < 0, ABSENT - bits, bits))


@triton.jit
def _from_order(order: tl.tensor) -> tl.tensor:
    return tl.where(order < 0, ABSENT - order, order).to(tl.float32, bitcast=True)


@triton.jit
def _take_best(order: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's COUNT highest entries, best first: their columns, their values, and the rest."""
    column, slot = tl.arange(0, order.shape[1])[None, :], tl.arange(0, SLOTS)[None, :]
    picks = tl.zeros([order.shape[0], SLOTS], tl.int32)
    picked = tl.zeros_like(picks)
    for k in range(COUNT + tl.program_id(1)):  # which is 0, but stops the unrolling: cold code is slow to fetch
        best = tl.max(order, 1, keep_dims=True)
        pick = tl.min(tl.where(order == best, column, order.shape[1]), 1, keep_dims=True)
        picks, picked = tl.where(slot == k, pick, picks), tl.where(slot == k, best, picked)
        order = tl.where(column == pick, ABSENT, order)
    return picks, _from_order(picked), order


@triton.jit
def _take_least(gaps: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns and values of each row's COUNT least `gaps`, which must leave room for a column in a uint32.

    With it the keys are distinct, so the next is the nearest above the last. Those below it wrap around, out of reach.
    """
    COLUMNS: tl.constexpr = gaps.shape[1]
    keys = gaps * COLUMNS + tl.arange(0, COLUMNS)[None, :].to(tl.uint32)
    slot, picked = tl.arange(0, SLOTS)[None, :], tl.zeros([gaps.shape[0], SLOTS], tl.uint32)
    floor = tl.zeros([gaps.shape[0], 1], tl.uint32)
    for k in range(COUNT + tl.program_id(1)):
        least = floor + tl.min(keys - floor, 1, keep_dims=True)
        picked, floor = tl.where(slot == k, least, picked), least + 1
    return (picked % COLUMNS).to(tl.int32), (picked // COLUMNS).to(tl.int32)


@triton.jit
def _take_best_short(order: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For values that fit a 16-bit float, whose low bits in fp32 are all 0."""
    SPARE: tl.constexpr = log2(order.shape[1])
    picks, gaps = _take_least((2**31 - 1 - order).to(tl.uint32) >> SPARE, COUNT, SLOTS)
    picked = (gaps << SPARE) ^ 2**31 - order.shape[1]
    return picks, _from_order(tl.where(picked == ABSENT, NOT_A_NUMBER, picked))


@triton.jit
def _take_best_near(order: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For any values, but quick if the picks are near the peak: within a factor of 4, with 256 columns."""
    FAR: tl.constexpr = 2**32 // order.shape[1] - 1
    peak = tl.max(order, 1, keep_dims=True)
    picks, gaps = _take_least(tl.minimum((peak - order).to(tl.uint32), FAR), COUNT, SLOTS)
    picked = _from_order(peak - gaps)
    if tl.max(tl.max(gaps, 1), 0) == FAR:
        picks, picked, _ = _take_best(order, COUNT, SLOTS)
    return picks, picked


@triton.jit
def _drop_groups(order: tl.tensor, SIZE: tl.constexpr, ROUTER: tl.constexpr) -> tl.tensor:
    groups = order.reshape(order.shape[0], order.shape[1] // padded(SIZE), padded(SIZE))
    best = tl.max(groups, 2)
    merit = best
    if ROUTER.group_score == "top2" and SIZE > 1:
        is_best = groups == best[:, :, None]
        second = tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, best, tl.max(tl.where(is_best, ABSENT, groups), 2))
        merit = _to_order(_from_order(best) + _from_order(second))
    merit = tl.where(tl.arange(0, groups.shape[1])[None, :] < ROUTER.num_groups, merit, ABSENT)
    rest = _take_best(merit, ROUTER.top_groups, groups.shape[1])[2]
    return tl.where(rest[:, :, None] == ABSENT, groups, tl.minimum(groups, DROPPED)).reshape(order.shape)


@triton.jit
def choose(
    keys: tl.tensor, E: tl.constexpr, ROUTER: tl.constexpr, SLOTS: tl.constexpr, SHORT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's experts, best first, and their keys: [rows, SLOTS], of which the first K slots count.

    `keys` is an fp32 tile with the columns of `load_rows`. SHORT says that it fits a 16-bit float, and has no groups.
    """
    SIZE: tl.constexpr = E // ROUTER.num_groups
    column = tl.arange(0, keys.shape[1])[None, :]
    present = (column // padded(SIZE) < ROUTER.num_groups) & (column % padded(SIZE) < SIZE)
    order = tl.where(present, _to_order(keys), ABSENT)
    if ROUTER.top_groups < ROUTER.num_groups:
        order = _drop_groups(order, SIZE, ROUTER)
    if SHORT:
        picks, chosen = _take_best_short(order, ROUTER.top_k, SLOTS)
    elif SLOTS < 32:  # a warp with one token would not gain
        picks, chosen = _take_best_near(order, ROUTER.top_k, SLOTS)
    else:
        picks, chosen, _ = _take_best(order, ROUTER.top_k, SLOTS)
    return picks // padded(SIZE) * SIZE + picks % padded(SIZE), chosen


@triton.jit
def weigh(chosen: tl.tensor, valid: tl.tensor, row: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """The weights of the `chosen` logits of `row`. Slots that are not `valid` take no part, and hold anything."""
    chosen = tl.where(valid, chosen, -float("inf"))  # whose score is 0, of every kind
    if ROUTER.renormalize and ROUTER.score == "softmax":
        weights = softmax(chosen, chosen)
    else:
        weights = _score(chosen, row, ROUTER)
        if ROUTER.renormalize:
            weights /= _sum_rows(weights) + 1e-20
    return weights * ROUTER.scale


@triton.jit
def route_tokens(
    gate: Gate, token: tl.tensor, T: tl.tensor, E: tl.constexpr, ROUTER: tl.constexpr, LEAST_SLOTS: tl.constexpr = 32
) -> tl.tensor:
    """Stores the ids and weights of those of `token` that are below T, and returns the ids, [rows, slots].

    With a warp per token, a slot for each thread spares the ids a trip through shared memory.
    """
    K: tl.constexpr = ROUTER.top_k
    SLOTS: tl.constexpr = max(LEAST_SLOTS, padded(K))
    slot = tl.arange(0, SLOTS)[None, :]
    live = (token[:, None] < T) & (slot < K)
    token = tl.minimum(token, T - 1)
    row = load_rows(gate.logits, token, E, ROUTER.num_groups)
    if gate.given_ids is not None:
        ids = tl.load(address(gate.given_ids, token[:, None], slot), live, 0).to(tl.int64)
        valid = live & (ids >= 0) & (ids < E)
        ids = tl.where(valid, ids, -1).to(tl.int32)
        chosen = load_slots(gate.logits, token, ids, valid)
    elif gate.choice_bias is None and ROUTER.num_groups == 1:
        ids, chosen = choose(row, E, ROUTER, SLOTS, is_short(gate.logits.data.dtype))
        valid = live
    else:
        bias = 0.0 if gate.choice_bias is None else load_rows(gate.choice_bias, token, E, ROUTER.num_groups)
        ids, valid = choose(_score(row, row, ROUTER) + bias, E, ROUTER, SLOTS, False)[0], live
        chosen = load_slots(gate.logits, token, ids, valid)
    weights = weigh(chosen, valid, row, ROUTER)
    if gate.expert_scale is not None:
        weights *= load_slots(gate.expert_scale, token, ids, valid)
    route = token[:, None] * K + slot
    tl.store(gate.ids + route, ids, live)
    tl.store(gate.weights + route, tl.where(valid, weights, 0.0), live)
    return ids


@triton.jit(do_not_specialize=["T"])
def choose_experts(
    gate: Gate,
    T: tl.tensor,
    E: tl.constexpr,
    ROUTER: tl.constexpr,
    WARPS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_previous(PDL)
    route_tokens(gate, tl.program_id(0) * ROWS + tl.arange(0, ROWS), T, E, ROUTER, 32 * WARPS // ROWS)


def route(gating: Gating, gpu: Gpu | None) -> Routing:
    gate, router, (tokens, experts), pdl = gate_of(gating), gating.router, gating.logits.shape, chained(gpu)
    warps = 4
    rows = warps if tokens < CROWD else warps * tokens_per_warp(experts, router.num_groups)
    args = (gate, tokens, experts, router, warps, rows, pdl)
    launch(choose_experts, -(-tokens // rows), *args, num_warps=warps, launch_pdl=pdl)
    return Routing(gate.ids, gate.weights)
