"""A stable sort of routes by expert, which needs neither global atomics nor cleared memory.

Each route falls in a bin: its local expert, then one bin for experts held elsewhere and one for invalid ids.

A few routes are sorted in one launch: every program sees them all, and a route's row is the number that precede it.
More take a counting sort in two. `count_routes` numbers the routes of each bin within a block, and leaves the block's
counts. `place_routes` adds up the counts, and so learns where its block's part of each bin starts.

Only the second launch is chained, so whatever was queued before the first is complete for the kernels that follow.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...routing import Gating, Router, Routing
from ...schedule import ELSEWHERE, Plan
from ...weights import Placement
from .launch import launch
from .pdl import await_previous, chained, release_next
from .routing import Gate, Strided, address, gate_of, power_of_two, route, route_tokens, strided, whole_warps, width

_ELSEWHERE = tl.constexpr(ELSEWHERE)  # and INVALID is one less
TAG = tl.constexpr(2048)  # a tag is number * TAG + bin
LONGEST_BLOCK = 2**19  # routes, so that a tag fits in int32


class Tuning(NamedTuple):
    fused_tokens: int = 16  # the most tokens that the sorting launch also routes
    fused_scores: int = 2048  # and the most scores: every program routes them all, on one multiprocessor
    few_routes: tuple[int, ...] = (512, 2048)  # the tiles of the one-launch sort
    queries: int = 32  # the rows or offsets that each of its programs finds
    blocks: int = 128  # of the counting sort; each reads the counts of all
    warps: int = 16
    tile: int = 128  # routes that are numbered at once, by comparing all pairs


TUNING = Tuning()


class Source(NamedTuple):
    """Where the routes come from."""

    ids: Strided
    expert_map: Strided | None


@dataclass(frozen=True)
class Sizes:
    """What the kernels are compiled for."""

    top_k: int
    local: int  # experts held here
    total: int  # ids from here on are invalid


class Sorted(NamedTuple):
    """A `Plan` as a kernel takes it, and a tensor to clear in passing."""

    offsets: torch.Tensor
    routes: torch.Tensor
    rows: torch.Tensor
    zero: torch.Tensor | None


@triton.jit
def _bins_of(ids: tl.tensor, live: tl.tensor, source: Source, offset: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    valid = live & (ids >= 0) & (ids < SIZES.total)
    local = ids.to(tl.int32) - offset
    if source.expert_map is not None:
        local = tl.load(source.expert_map.data + ids * source.expert_map.column_stride, valid, -1)
    here = (local >= 0) & (local < SIZES.local)
    return tl.where(valid, tl.where(here, local.to(tl.int32), SIZES.local), SIZES.local + 1)


@triton.jit
def load_bins(source: Source, route: tl.tensor, end: tl.tensor, offset: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Routes from `end` on count as invalid."""
    ids = tl.load(address(source.ids, route // SIZES.top_k, route % SIZES.top_k), route < end, 0)
    return _bins_of(ids, route < end, source, offset, SIZES)


@triton.jit
def _store_rows(
    out: Sorted, route: tl.tensor, row: tl.tensor, bins: tl.tensor, live: tl.tensor, E: tl.constexpr
) -> None:
    tl.store(out.rows + route, tl.where(bins < E, row, _ELSEWHERE + E - bins), live)
    tl.store(out.routes + row, route, live & (bins < E))


@triton.jit
def fill(target: tl.tensor, size: tl.tensor, value: tl.tensor, TILE: tl.constexpr) -> None:
    """The programs share the work."""
    for first in range(tl.program_id(0) * TILE, size, tl.num_programs(0) * TILE):
        at = first + tl.arange(0, TILE)
        tl.store(target + at, value, at < size)


@triton.jit(do_not_specialize=["T", "offset", "zeros"])
def sort_few_routes(
    gate: Gate | None,
    source: Source,
    out: Sorted,
    T: tl.tensor,
    offset: tl.tensor,
    zeros: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A query asks how many routes precede a key. There is one for each route, and then one for each offset."""
    release_next(PDL)
    await_previous(PDL)
    K: tl.constexpr = SIZES.top_k
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    if ROUTER is not None:
        # Every program stores the same ids and weights.
        token, slot = tl.arange(0, TILE // width(K)), tl.arange(0, width(K))[None, :]
        ids = route_tokens(gate, token, T, SIZES.total, ROUTER)
        bins = _bins_of(ids, (token[:, None] < T) & (slot < K), source, offset, SIZES).reshape(TILE)
        place = query // K * width(K) + query % K
    else:
        bins = load_bins(source, tl.arange(0, TILE), T * K, offset, SIZES)
        place = query
    keys = bins * TILE + tl.arange(0, TILE)
    expert = query - T * K
    key = tl.where(expert < 0, tl.gather(keys, tl.minimum(place, TILE - 1), 0), expert * TILE)
    preceding = tl.sum((keys[:, None] < key[None, :]).to(tl.int32), 0)
    _store_rows(out, query, preceding, key // TILE, expert < 0, SIZES.local)
    tl.store(out.offsets + expert, preceding, (expert >= 0) & (expert <= SIZES.local))
    if out.zero is not None:
        fill(out.zero, zeros, 0, 128)


@triton.jit
def count_earlier_equals(bins: tl.tensor) -> tl.tensor:
    place = tl.arange(0, bins.shape[0])
    return tl.sum(((bins[:, None] == bins[None, :]) & (place[:, None] < place[None, :])).to(tl.int32), 0)


@triton.jit
def count_block(
    source: Source,
    tags: tl.tensor,
    counts: tl.tensor,
    T: tl.tensor,
    span: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Tags each route of this program's `span` tokens, and stores the block's row of `counts`."""
    BINS: tl.constexpr = width(SIZES.local)
    start = tl.program_id(0) * span * SIZES.top_k
    end = tl.minimum(start + span * SIZES.top_k, T * SIZES.top_k)
    source = Source(*source)
    seen = tl.zeros([BINS], tl.int32)
    bins = load_bins(source, start + tl.arange(0, TILE), end, offset, SIZES)
    for first in range(start, end, TILE):
        route = first + tl.arange(0, TILE)
        following = load_bins(source, route + TILE, end, offset, SIZES)  # early, to hide the latency
        number = tl.gather(seen, bins % BINS, 0) + count_earlier_equals(bins)
        tl.store(tags + route, number * TAG + bins, route < end)
        seen += tl.histogram(bins % BINS, BINS, bins < SIZES.local)
        bins = following
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), seen)


@triton.jit(do_not_specialize=["T", "span", "offset"])
def count_routes(
    gate: Gate | None,
    source: Source,
    tags: tl.tensor,
    counts: tl.tensor,
    T: tl.tensor,
    span: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    if ROUTER is not None:
        gate = Gate(*gate)  # Triton 3.6 loses the constants of a nested tuple in a loop, unless it is rebuilt
        start = tl.program_id(0) * span
        for first in range(start, tl.minimum(start + span, T), ROWS):
            route_tokens(gate, first + tl.arange(0, ROWS), T, SIZES.total, ROUTER)
        tl.debug_barrier()  # other warps read the ids back
    count_block(source, tags, counts, T, span, offset, SIZES, TILE)


@triton.jit
def sum_counts(counts: tl.tensor, blocks: tl.tensor, BINS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each bin's routes in all blocks, and in those before this program's."""
    STEP: tl.constexpr = min(128, 16384 // BINS)
    total, before = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)[:, None]
        part = tl.load(counts + block * BINS + tl.arange(0, BINS)[None, :], block < blocks, 0)
        total += tl.sum(part, 0)
        before += tl.sum(tl.where(block < tl.program_id(0), part, 0), 0)
    return total, before


@triton.jit
def untag(tags: tl.tensor, starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The routes' bins and rows, given where the block's part of each bin starts."""
    bins = tags % TAG
    return bins, tl.gather(starts, bins % starts.shape[0], 0) + tags // TAG


@triton.jit(do_not_specialize=["routes", "span", "zeros"])
def place_routes(
    out: Sorted,
    counts: tl.tensor,
    routes: tl.tensor,
    span: tl.tensor,
    zeros: tl.tensor,
    E: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Turns the tags in `out.rows` into rows. Here `span` counts routes."""
    release_next(PDL)
    await_previous(PDL)
    start = tl.program_id(0) * span
    end = tl.minimum(start + span, routes)
    route = start + tl.arange(0, TILE)
    tags = tl.load(out.rows + route, route < end, 0)
    total, before = sum_counts(counts, tl.num_programs(0), width(E))
    ends = tl.cumsum(total, 0)
    for _ in range(start, end, TILE):
        following = tl.load(out.rows + route + TILE, route + TILE < end, 0)
        bins, row = untag(tags, ends - total + before)
        _store_rows(out, route, row, bins, route < end, E)
        route, tags = route + TILE, following
    if tl.program_id(0) == 0:
        expert = tl.arange(0, width(E))
        tl.store(out.offsets, 0)
        tl.store(out.offsets + 1 + expert, ends, expert < E)
    if out.zero is not None:
        fill(out.zero, zeros, 0, TILE)


def cut_blocks(tokens: int, top_k: int, step: int) -> tuple[int, int]:
    """The number of blocks of a counting sort, and the tokens in each: a multiple of `step`."""
    span = min(max(-(-tokens // TUNING.blocks), TUNING.tile // top_k), LONGEST_BLOCK // top_k)
    span = -(-span // step) * step
    return -(-tokens // span), span


def _sort(
    gate: Gate | None,
    source: Source,
    sizes: Sizes,
    router: Router | None,
    offset: int,
    gpu: Gpu | None,
    zero: torch.Tensor | None,
    tile: int,
    *,
    follows: bool = False,
) -> Plan:
    """In one launch if `tile` holds all the routes, and in two if it is 0."""
    ids, pdl, zeros = source.ids.data, chained(gpu), 0 if zero is None else zero.numel()
    tokens, top_k = ids.shape
    routes = tokens * top_k
    out = Sorted(
        ids.new_empty(sizes.local + 1, dtype=torch.int32),
        ids.new_empty(routes, dtype=torch.int32),
        ids.new_empty((tokens, top_k), dtype=torch.int32),
        zero,
    )
    if tile:
        warps = tile // whole_warps(top_k) if gate else max(4, tile // 128)
        programs = (routes + sizes.local) // TUNING.queries + 1
        args = (gate, source, out, tokens, offset, zeros, sizes, router, tile, TUNING.queries, pdl)
        launch(sort_few_routes, programs, *args, num_warps=warps, launch_pdl=pdl and follows)
    else:
        warps = TUNING.warps
        blocks, span = cut_blocks(tokens, top_k, warps)
        counts = out.rows.new_empty((blocks, whole_warps(sizes.local)))
        args = (gate, source, out.rows, counts, tokens, span, offset, sizes, router, warps, TUNING.tile, pdl)
        launch(count_routes, blocks, *args, num_warps=warps)
        args = (out, counts, routes, span * top_k, zeros, sizes.local, 32 * warps, pdl)
        launch(place_routes, blocks, *args, num_warps=warps, launch_pdl=pdl)
    return Plan(out.offsets, out.routes, out.rows)


def _tile_for(routes: int) -> int:
    for tile in TUNING.few_routes:
        if routes <= tile:
            return tile
    return 0


def _unpack(placement: Placement | None, num_experts: int) -> tuple[int, int, Strided | None]:
    if placement is None:
        return num_experts, 0, None
    return placement.total or num_experts, placement.offset, None if placement.map is None else strided(placement.map)


def plan(
    expert_ids: torch.Tensor,
    num_experts: int,
    placement: Placement | None,
    gpu: Gpu | None,
    zero: torch.Tensor | None = None,
) -> Plan:
    """`num_experts` are held here. `zero`, contiguous int32, is cleared in passing."""
    total, offset, expert_map = _unpack(placement, num_experts)
    source, sizes = Source(strided(expert_ids), expert_map), Sizes(expert_ids.shape[1], num_experts, total)
    return _sort(None, source, sizes, None, offset, gpu, zero, _tile_for(expert_ids.numel()))


def route_and_plan(
    routing: Routing | Gating,
    num_experts: int,
    placement: Placement | None,
    gpu: Gpu | None,
    zero: torch.Tensor | None = None,
) -> tuple[Routing, Plan]:
    """At most two launches. A `Routing` comes back as it is."""
    if isinstance(routing, Routing):
        return routing, plan(routing.expert_ids, num_experts, placement, gpu, zero)
    total, offset, expert_map = _unpack(placement, num_experts)
    router, (tokens, experts) = routing.router, routing.logits.shape
    rows = max(4, power_of_two(tokens))
    tile = rows * whole_warps(router.top_k)
    fused = rows <= TUNING.fused_tokens and rows * whole_warps(experts, router.num_groups) <= TUNING.fused_scores
    if not fused or tile > TUNING.few_routes[0]:
        tile = _tile_for(tokens * router.top_k)
        if tile:
            chosen = route(routing, gpu)
            source, sizes = Source(strided(chosen.expert_ids), expert_map), Sizes(router.top_k, num_experts, total)
            return chosen, _sort(None, source, sizes, None, offset, gpu, zero, tile, follows=True)
    gate = gate_of(routing)
    source, sizes = Source(strided(gate.ids), expert_map), Sizes(router.top_k, num_experts, total)
    return Routing(gate.ids, gate.weights), _sort(gate, source, sizes, router, offset, gpu, zero, tile)
