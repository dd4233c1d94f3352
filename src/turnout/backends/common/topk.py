"""The best K of each row of a tile. Ties go to the lower column."""

import triton
import triton.language as tl

from .padding import log2, padded

# Scores are ranked as integers, whose maximum over a warp is one instruction. These three lie below -inf.
ABSENT = tl.constexpr(-(2**31))  # padding, or chosen already
DROPPED = tl.constexpr(-(2**31) + 1)  # in a group that lost
NOT_A_NUMBER = tl.constexpr(-(2**31) + 2)


@triton.constexpr_function
def is_short(pointer: tl.pointer_type) -> bool:
    return pointer.element_ty.primitive_bitwidth == 16


@triton.jit
def to_order(value: tl.tensor) -> tl.tensor:
    """Integers that compare as the floats do, with -0 equal to 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, NOT_A_NUMBER, tl.where(bits < 0, ABSENT - bits, bits))


@triton.jit
def from_order(order: tl.tensor) -> tl.tensor:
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
    return picks, from_order(picked), order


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
    return picks, from_order(tl.where(picked == ABSENT, NOT_A_NUMBER, picked))


@triton.jit
def _take_best_near(order: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For any values, but quick if the picks are near the peak: within a factor of 4, with 256 columns."""
    FAR: tl.constexpr = 2**32 // order.shape[1] - 1
    peak = tl.max(order, 1, keep_dims=True)
    picks, gaps = _take_least(tl.minimum((peak - order).to(tl.uint32), FAR), COUNT, SLOTS)
    picked = from_order(peak - gaps)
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
        merit = to_order(from_order(best) + from_order(second))
    merit = tl.where(tl.arange(0, groups.shape[1])[None, :] < ROUTER.num_groups, merit, ABSENT)
    rest = _take_best(merit, ROUTER.top_groups, groups.shape[1])[2]
    return tl.where(rest[:, :, None] == ABSENT, groups, tl.minimum(groups, DROPPED)).reshape(order.shape)


@triton.jit
def choose(
    keys: tl.tensor, E: tl.constexpr, ROUTER: tl.constexpr, SLOTS: tl.constexpr, SHORT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's experts, best first, and their keys: [rows, SLOTS], of which the first K slots count.

    `keys` is an fp32 tile with the columns of `routing.load_rows`.
    SHORT says that it fits a 16-bit float, and has no groups.
    """
    SIZE: tl.constexpr = E // ROUTER.num_groups
    column = tl.arange(0, keys.shape[1])[None, :]
    present = (column // padded(SIZE) < ROUTER.num_groups) & (column % padded(SIZE) < SIZE)
    order = tl.where(present, to_order(keys), ABSENT)
    if ROUTER.top_groups < ROUTER.num_groups:
        order = _drop_groups(order, SIZE, ROUTER)
    if SHORT:
        picks, chosen = _take_best_short(order, ROUTER.top_k, SLOTS)
    elif SLOTS < 32:  # a warp with one token would not gain
        picks, chosen = _take_best_near(order, ROUTER.top_k, SLOTS)
    else:
        picks, chosen, _ = _take_best(order, ROUTER.top_k, SLOTS)
    return picks // padded(SIZE) * SIZE + picks % padded(SIZE), chosen
