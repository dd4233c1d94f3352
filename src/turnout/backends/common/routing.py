"""From logits to each token's experts and weights. A token stays in one warp, so no reduction needs shared memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...routing import Gating, Routing
from .launch import launch
from .padding import log2, padded, whole_warps, width
from .pdl import await_previous, chained, release_next
from .scores import score_and_growth
from .strided import Strided, address, strided
from .topk import choose, from_order, is_short, to_order

# A warp per token answers soonest. From this many tokens on, it is the total work that counts, and tokens share a warp.
CROWD = 2048


class RoutingArgs(NamedTuple):
    """A `Gating` as a kernel takes it, and the contiguous [T, K] results."""

    logits: Strided
    choice_bias: Strided | None
    given_ids: Strided | None
    expert_scale: Strided | None
    ids: torch.Tensor
    weights: torch.Tensor
    shares: tl.constexpr  # that a logit is the sum of; they lie E columns apart


def routing_args(gating: Gating) -> RoutingArgs:
    logits, router, bias, given_ids, scale, _ = gating
    shape = (logits.shape[0], router.top_k)
    return RoutingArgs(
        Strided(logits, logits.stride(0), logits.stride(-1)),
        None if bias is None else strided(bias),
        None if given_ids is None else strided(given_ids),
        None if scale is None else strided(scale),
        logits.new_empty(shape, dtype=torch.int32),
        logits.new_empty(shape, dtype=torch.float32),
        tl.constexpr(logits.shape[1] if logits.ndim == 3 else 1),
    )


def tokens_per_warp(experts: int, groups: int = 1, most: int = 4) -> int:
    """As many as leave a thread at most 32 scores."""
    return max(1, min(most, 1024 // whole_warps(experts, groups)))


def register_budget(gate: RoutingArgs | None, warps: int) -> int | None:
    """A kernel's `maxnreg`. Unless it is stated, ptxas saves registers by loading the shares a few at a time."""
    return None if gate is None or gate.shares == 1 else min(128, 2048 // warps)


@triton.jit
def _load_sum(at: tl.tensor, mask: tl.tensor, E: tl.constexpr, SHARES: tl.constexpr) -> tl.tensor:
    total = tl.load(at, mask, -float("inf")).to(tl.float32)
    for share in tl.static_range(1, SHARES):
        total += tl.load(at + share * E, mask, 0.0)
    return total


@triton.jit
def _load_strips(
    matrix: Strided,
    token: tl.tensor,
    E: tl.constexpr,
    GROUPS: tl.constexpr,
    SHARES: tl.constexpr,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows, 32, strips]: the 32 columns from FIRST on, then those from FIRST + STEP on, and so forth."""
    if width(E, GROUPS) > STEP:
        even = _load_strips(matrix, token, E, GROUPS, SHARES, FIRST, 2 * STEP)
        return tl.interleave(even, _load_strips(matrix, token, E, GROUPS, SHARES, FIRST + STEP, 2 * STEP))
    else:
        SIZE: tl.constexpr = E // GROUPS
        column = FIRST + tl.arange(0, 32)[None, :]
        group, member = column // padded(SIZE), column % padded(SIZE)
        present = (group < GROUPS) & (member < SIZE)
        strip = _load_sum(address(matrix, token[:, None], group * SIZE + member), present, E, SHARES)
        return strip.reshape(token.shape[0], 32, 1)


@triton.jit
def load_rows(
    matrix: Strided, token: tl.tensor, E: tl.constexpr, GROUPS: tl.constexpr, SHARES: tl.constexpr = 1
) -> tl.tensor:
    """Rows `token` of a [T, E] matrix, as an fp32 tile whose padding is -inf.

    Loaded at once, a row would be spread over several warps. Narrow strips keep it in one, or in a part of one
    if the program has more rows than warps.
    """
    strips = _load_strips(matrix, token, E, GROUPS, SHARES, 0, 32)
    return strips.permute(0, 2, 1).reshape(token.shape[0], width(E, GROUPS))


@triton.jit
def load_slots(
    matrix: Strided, token: tl.tensor, ids: tl.tensor, valid: tl.tensor, E: tl.constexpr = 0, SHARES: tl.constexpr = 1
) -> tl.tensor:
    """Columns `ids` of rows `token`, in fp32, or -inf. Loaded as a matrix, a row would be spread over the warps."""
    values = _load_sum(address(matrix, token[:, None], ids).reshape(ids.numel), valid.reshape(ids.numel), E, SHARES)
    return values.reshape(ids.shape)


@triton.jit
def _sum_rows(values: tl.tensor) -> tl.tensor:
    """In a fixed order, so that a token's weights do not depend on how many threads share it."""
    for _ in tl.static_range(log2(values.shape[1])):
        values = tl.sum(values.reshape(values.shape[0], 2, values.shape[1] // 2), 1)
    return values


@triton.jit
def softmax(logits: tl.tensor, row: tl.tensor) -> tl.tensor:
    peak = from_order(tl.max(to_order(row), 1, keep_dims=True))
    return score_and_growth(logits, peak, "softmax")[0] / _sum_rows(score_and_growth(row, peak, "softmax")[0])


@triton.jit
def _score(logits: tl.tensor, row: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """The scores of some `logits` of `row`."""
    if ROUTER.score == "softmax":
        return softmax(logits, row)
    else:
        return score_and_growth(logits, 0.0, tl.constexpr(ROUTER.score))[0]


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
    gate: RoutingArgs,
    token: tl.tensor,
    T: tl.tensor,
    E: tl.constexpr,
    ROUTER: tl.constexpr,
    LEAST_SLOTS: tl.constexpr = 32,
) -> tl.tensor:
    """Stores the ids and weights of those of `token` that are below T, and returns the ids, [rows, slots].

    With a warp per token, a slot for each thread spares the ids a trip through shared memory.
    """
    K: tl.constexpr = ROUTER.top_k
    SLOTS: tl.constexpr = max(LEAST_SLOTS, padded(K))
    slot = tl.arange(0, SLOTS)[None, :]
    live = (token[:, None] < T) & (slot < K)
    token = tl.minimum(token, T - 1)
    row = load_rows(gate.logits, token, E, ROUTER.num_groups, gate.shares)
    if gate.given_ids is not None:
        ids = tl.load(address(gate.given_ids, token[:, None], slot), live, 0).to(tl.int64)
        valid = live & (ids >= 0) & (ids < E)
        ids = tl.where(valid, ids, -1).to(tl.int32)
        chosen = load_slots(gate.logits, token, ids, valid, E, gate.shares)
    elif gate.choice_bias is None and ROUTER.num_groups == 1:
        ids, chosen = choose(row, E, ROUTER, SLOTS, is_short(gate.logits.data.dtype))
        valid = live
    else:
        bias = 0.0 if gate.choice_bias is None else load_rows(gate.choice_bias, token, E, ROUTER.num_groups)
        ids, valid = choose(_score(row, row, ROUTER) + bias, E, ROUTER, SLOTS, False)[0], live
        chosen = load_slots(gate.logits, token, ids, valid, E, gate.shares)
    weights = weigh(chosen, valid, row, ROUTER)
    if gate.expert_scale is not None:
        weights *= load_slots(gate.expert_scale, token, ids, valid)
    route = token[:, None] * K + slot
    tl.store(gate.ids + route, ids, live)
    tl.store(gate.weights + route, tl.where(valid, weights, 0.0), live)
    return ids


@triton.jit(do_not_specialize=["T"])
def choose_experts(
    gate: RoutingArgs,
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
    gate, router, (tokens, *_, experts), pdl = routing_args(gating), gating.router, gating.logits.shape, chained(gpu)
    warps = 4
    rows = warps if tokens < CROWD else warps * tokens_per_warp(experts, router.num_groups)
    args = (gate, tokens, experts, router, warps, rows, pdl)
    launch(
        choose_experts, -(-tokens // rows), *args, num_warps=warps, maxnreg=register_budget(gate, warps), launch_pdl=pdl
    )
    return Routing(gate.ids, gate.weights)
