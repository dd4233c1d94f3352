"""A stable sort of routes by expert, which needs neither global atomics nor cleared memory.

Each route falls in a bin: its local expert, then one bin for experts held elsewhere and one for invalid ids.

A few routes are sorted in one launch: every program sees them all, and a route's row is the number that precede it.
More take a counting sort in two. `count_routes` numbers the routes of each bin within a block, and leaves the block's
counts. `place_routes` adds up the counts, and so learns where the block's part of each bin starts.

A sort releases the next kernel only once whatever came before the sort is complete, so that kernel may run beside it.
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
TAG = tl.constexpr(2048)  # between the launches, a route is tagged with its number * TAG + its bin
LONGEST_BLOCK = 2**19  # routes, so that a tag fits in int32
SHARE = tl.constexpr(1024)  # routes that one program places


class Tuning(NamedTuple):
    fused_scores: int = 2048  # the most that the one-launch sort also routes: each of its programs does them all
    few_routes: tuple[int, ...] = (512, 2048)  # the tiles of the one-launch sort
    queries: int = 32  # rows or offsets that each of its programs finds
    blocks: int = 128  # of the counting sort; placing any route takes the counts of all
    warps: int = 16
    tile: int = 128  # routes that are numbered at once, by comparing all pairs


TUNING = Tuning()


class Source(NamedTuple):
    ids: Strided
    expert_map: Strided | None


@dataclass(frozen=True)
class Sizes:
    top_k: int
    local: int  # experts held here
    total: int  # ids from here on are invalid


class Job(NamedTuple):
    """The leading arguments of a sort's first kernel. With a gate and a router, it computes the ids too."""

    gate: Gate | None
    source: Source
    tokens: int
    offset: int
    sizes: Sizes
    router: Router | None


class Sorted(NamedTuple):
    """A `Plan` as a kernel takes it, and a tensor to clear in passing."""

    offsets: torch.Tensor
    routes: torch.Tensor
    rows: torch.Tensor
    zero: torch.Tensor | None


class Blocks(NamedTuple):
    """How a counting sort is cut up."""

    counting: int  # programs of the first launch, one per block
    placing: int  # programs of the second
    tokens: int  # per block
    counts: torch.Tensor  # [blocks, width(experts)]


@triton.jit
def fill(target: tl.tensor, size: tl.tensor, value: tl.tensor, TILE: tl.constexpr) -> None:
    """The programs share the work."""
    for first in range(tl.program_id(0) * TILE, size, tl.num_programs(0) * TILE):
        at = first + tl.arange(0, TILE)
        tl.store(target + at, value, at < size)


@triton.jit
def count_positive(pairs: tl.tensor) -> tl.tensor:
    """Per column, of whole numbers in fp32. A float addition clamps for free, at twice the rate of a comparison."""
    return tl.sum(tl.clamp(pairs, 0.0, 1.0), 0).to(tl.int32)


@triton.jit
def bins_of(ids: tl.tensor, live: tl.tensor, source: Source, offset: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    valid = live & (ids >= 0) & (ids < SIZES.total)
    local = ids.to(tl.int32) - offset
    if source.expert_map is not None:
        local = tl.load(source.expert_map.data + ids.to(tl.int64) * source.expert_map.column_stride, valid, -1)
    here = (local >= 0) & (local < SIZES.local)
    return tl.where(valid, tl.where(here, local.to(tl.int32), SIZES.local), SIZES.local + 1)


@triton.jit
def load_bins(source: Source, route: tl.tensor, end: tl.tensor, offset: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Routes from `end` on count as invalid."""
    ids = tl.load(address(source.ids, route // SIZES.top_k, route % SIZES.top_k), route < end, 0)
    return bins_of(ids, route < end, source, offset, SIZES)


@triton.jit
def _store(out: Sorted, route: tl.tensor, row: tl.tensor, bins: tl.tensor, live: tl.tensor, E: tl.constexpr) -> None:
    tl.store(out.rows + route, tl.where(bins < E, row, _ELSEWHERE + E - bins), live)
    tl.store(out.routes + row, route, live & (bins < E))


@triton.jit(do_not_specialize=["T", "offset", "zeros"])
def sort_few_routes(
    gate: Gate | None,
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    out: Sorted,
    zeros: tl.tensor,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A query asks how many routes precede a key. There is one for each route, and then one for each offset."""
    await_previous(PDL)
    release_next(PDL)
    K: tl.constexpr = SIZES.top_k
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    if ROUTER is not None:
        token, slot = tl.arange(0, TILE // width(K)), tl.arange(0, width(K))[None, :]
        ids = route_tokens(gate, token, T, SIZES.total, ROUTER)  # every program stores the same ids and weights
        bins = bins_of(ids, (token[:, None] < T) & (slot < K), source, offset, SIZES).reshape(TILE)
        place = query // K * width(K) + query % K
    else:
        bins = load_bins(source, tl.arange(0, TILE), T * K, offset, SIZES)
        place = query
    keys = bins * TILE + tl.arange(0, TILE)
    expert = query - T * K
    key = tl.where(expert < 0, tl.gather(keys, tl.minimum(place, TILE - 1), 0), expert * TILE)
    preceding = count_positive(key.to(tl.float32)[None, :] - keys.to(tl.float32)[:, None])
    _store(out, query, preceding, key // TILE, expert < 0, SIZES.local)
    tl.store(out.offsets + expert, preceding, (expert >= 0) & (expert <= SIZES.local))
    if out.zero is not None:
        fill(out.zero, zeros, 0, 512)


@triton.jit
def count_earlier_equals(bins: tl.tensor) -> tl.tensor:
    TILE: tl.constexpr = bins.shape[0]
    place = tl.arange(0, TILE)
    keys = (bins * 2 * TILE + place).to(tl.float32)  # an earlier equal's key is less by 1 to TILE - 1
    others = tl.gather(keys, place, 0)  # through shared memory, or each thread would load and bin them all again
    return count_positive(TILE // 2 - tl.abs((keys - TILE // 2)[None, :] - others[:, None]))


@triton.jit
def count_block(
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    tags: tl.tensor,
    counts: tl.tensor,
    span: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Tags each route of this program's `span` tokens, and stores the block's row of `counts`."""
    BINS: tl.constexpr = width(SIZES.local)
    source = Source(*source)  # in a loop, Triton 3.6 loses the constants of a nested tuple that is not rebuilt
    start = tl.program_id(0) * span * SIZES.top_k
    end = tl.minimum(start + span * SIZES.top_k, T * SIZES.top_k)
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


@triton.jit(do_not_specialize=["T", "offset", "span"])
def count_routes(
    gate: Gate | None,
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    tags: tl.tensor,
    counts: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    release_next(PDL)
    if ROUTER is not None:
        gate = Gate(*gate)  # type: ignore[misc]  # rebuilt, as in count_block
        start = tl.program_id(0) * span
        for first in range(start, tl.minimum(start + span, T), ROWS):
            route_tokens(gate, first + tl.arange(0, ROWS), T, SIZES.total, ROUTER)
        tl.debug_barrier()  # other warps read the ids back
    count_block(source, T, offset, SIZES, tags, counts, span, TILE)


@triton.jit
def load_share(
    tags: tl.tensor, counts: tl.tensor, routes: tl.tensor, span: tl.tensor, E: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's share of a block of `span` routes, and the routes of each expert in all blocks.

    Returns the routes, which of them exist, their bins, their numbers among all routes of the bin, and those totals.
    """
    BINS: tl.constexpr = width(E)
    STEP: tl.constexpr = min(128, 16384 // BINS)
    shares, blocks = tl.cdiv(span, SHARE), tl.cdiv(routes, span)
    own = tl.program_id(0) // shares
    within = tl.program_id(0) % shares * SHARE + tl.arange(0, SHARE)
    route = own * span + within
    live = (within < span) & (route < routes)
    tag = tl.load(tags + route, live, E)
    totals, before = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)[:, None]
        part = tl.load(counts + block * BINS + tl.arange(0, BINS)[None, :], block < blocks, 0)
        totals += tl.sum(part, 0)
        before += tl.sum(tl.where(block < own, part, 0), 0)
    return route, live, tag % TAG, tag // TAG + look_up(before, tag % TAG), totals


@triton.jit
def look_up(table: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Bins past the table's end give anything."""
    return tl.gather(table, bins % table.shape[0], 0)


@triton.jit
def store_offsets(offsets: tl.tensor, ends: tl.tensor, E: tl.constexpr) -> None:
    expert = tl.arange(0, ends.shape[0])
    tl.store(offsets, 0)
    tl.store(offsets + 1 + expert, ends, expert < E)


@triton.jit
def owners(items: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """The expert whose range holds each item; past the last range, the length of `ends`."""
    return tl.sum((ends[:, None] <= items[None, :]).to(tl.int32), 0)


@triton.jit(do_not_specialize=["routes", "span", "zeros"])
def place_routes(
    out: Sorted,
    zeros: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    span: tl.tensor,
    E: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Turns the tags in `out.rows` into rows."""
    release_next(PDL)
    await_previous(PDL)
    route, live, bins, number, totals = load_share(out.rows, counts, routes, span, E)
    ends = tl.cumsum(totals, 0)
    _store(out, route, look_up(ends - totals, bins) + number, bins, live, E)
    if tl.program_id(0) == 0:
        store_offsets(out.offsets, ends, E)
    if out.zero is not None:
        fill(out.zero, zeros, 0, 512)


def cut_blocks(tokens: int, top_k: int, step: int) -> tuple[int, int]:
    """The number of blocks of a counting sort, and the tokens in each: a multiple of `step`."""
    span = min(max(-(-tokens // TUNING.blocks), TUNING.tile // top_k), LONGEST_BLOCK // top_k)
    span = -(-span // step) * step
    return -(-tokens // span), span


def allocate_blocks(ids: torch.Tensor, num_experts: int) -> Blocks:
    tokens, top_k = ids.shape
    blocks, span = cut_blocks(tokens, top_k, TUNING.warps)  # each warp routes a token at a time
    counts = ids.new_empty((blocks, whole_warps(num_experts)), dtype=torch.int32)
    return Blocks(blocks, blocks * -(-span * top_k // SHARE.value), span, counts)


def job_for(ids: torch.Tensor, num_experts: int, placement: Placement | None) -> Job:
    total, offset, expert_map = num_experts, 0, None
    if placement is not None:
        total, offset = placement.total or num_experts, placement.offset
        expert_map = None if placement.map is None else strided(placement.map)
    tokens, top_k = ids.shape
    return Job(None, Source(strided(ids), expert_map), tokens, offset, Sizes(top_k, num_experts, total), None)


def _allocate(job: Job, zero: torch.Tensor | None) -> tuple[Sorted, int]:
    rows = job.source.ids.data.new_empty((job.tokens, job.sizes.top_k), dtype=torch.int32)
    out = Sorted(rows.new_empty(job.sizes.local + 1), rows.new_empty(rows.numel()), rows, zero)
    return out, 0 if zero is None else zero.numel()


def _sort_few(job: Job, zero: torch.Tensor | None, tile: int, warps: int, pdl: bool) -> Plan:
    out, zeros = _allocate(job, zero)
    programs = (job.tokens * job.sizes.top_k + job.sizes.local) // TUNING.queries + 1
    args = (*job, out, zeros, tile, TUNING.queries, pdl)
    launch(sort_few_routes, programs, *args, num_warps=warps, launch_pdl=pdl)
    return Plan(out.offsets, out.routes, out.rows)


def _sort_many(job: Job, zero: torch.Tensor | None, pdl: bool) -> Plan:
    out, zeros = _allocate(job, zero)
    blocks, warps, top_k = allocate_blocks(out.rows, job.sizes.local), TUNING.warps, job.sizes.top_k
    counting = (*job, out.rows, blocks.counts, blocks.tokens, warps, TUNING.tile, pdl)
    launch(count_routes, blocks.counting, *counting, num_warps=warps, launch_pdl=pdl)
    placing = (out, zeros, blocks.counts, job.tokens * top_k, blocks.tokens * top_k, job.sizes.local, pdl)
    launch(place_routes, blocks.placing, *placing, num_warps=16, launch_pdl=pdl)
    return Plan(out.offsets, out.routes, out.rows)


def _sort_ids(job: Job, zero: torch.Tensor | None, pdl: bool) -> Plan:
    for tile in TUNING.few_routes:
        if job.tokens * job.sizes.top_k <= tile:
            return _sort_few(job, zero, tile, min(16, tile // 64), pdl)
    return _sort_many(job, zero, pdl)


def plan(
    expert_ids: torch.Tensor,
    num_experts: int,
    placement: Placement | None,
    gpu: Gpu | None,
    zero: torch.Tensor | None = None,
) -> Plan:
    """`num_experts` are held here. `zero`, contiguous int32, is cleared in passing."""
    return _sort_ids(job_for(expert_ids, num_experts, placement), zero, chained(gpu))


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
    router, (tokens, experts), pdl = routing.router, routing.logits.shape, chained(gpu)
    warps = max(4, power_of_two(tokens))
    tile = warps * whole_warps(router.top_k)
    fused = tile <= 1024 and warps * whole_warps(experts, router.num_groups) <= TUNING.fused_scores
    if not fused and tokens * router.top_k <= TUNING.few_routes[-1]:
        chosen = route(routing, gpu)
        return chosen, _sort_ids(job_for(chosen.expert_ids, num_experts, placement), zero, pdl)
    gate = gate_of(routing)
    job = job_for(gate.ids, num_experts, placement)._replace(gate=gate, router=router)
    order = _sort_few(job, zero, tile, warps, pdl) if fused else _sort_many(job, zero, pdl)
    return Routing(gate.ids, gate.weights), order
