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
from .routing import (
    Gate,
    Strided,
    address,
    gate_of,
    log2,
    power_of_two,
    route,
    route_tokens,
    strided,
    whole_warps,
    width,
)

_ELSEWHERE = tl.constexpr(ELSEWHERE)  # and INVALID is one less
BLOCKS = tl.constexpr(128)  # the most of a counting sort; placing any route takes the counts of all
SECTOR = tl.constexpr(8)  # blocks come in multiples of this, so that their counts can be loaded as vectors
SHARE = tl.constexpr(1024)  # routes that one program places


class Tuning(NamedTuple):
    fused_scores: int = 2048  # the most that the one-launch sort also routes: each of its programs does them all
    few_routes: tuple[int, ...] = (512, 2048)  # the tiles of the one-launch sort
    queries: int = 32  # rows or offsets that each of its programs finds
    blocks: int = BLOCKS.value  # of the counting sort, at most BLOCKS
    warps: int = 8  # of a program that counts; it numbers a route per thread at a time
    placing_warps: int = 16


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
    """The leading arguments of the one-launch sort. With a gate and a router, it computes the ids too."""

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
    counts: torch.Tensor  # [width(experts), BLOCKS], so that a sum over blocks stays within a warp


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
def look_up(table: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Through shared memory, whatever the shapes. Places past the table's end give anything."""
    return tl.gather(table.ravel(), places.ravel() & table.numel - 1, 0).reshape(places.shape)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)


@triton.jit
def _number_tile(bins: tl.tensor, E: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """How many earlier routes of the tile share each route's bin, and how many each expert has. A route per thread.

    Each warp makes a word for every bin, with a bit for each of its routes that falls there. It narrows the words down
    by one binary digit of the bins at a time. The shapes keep every sum within a warp or a thread.
    """
    WARPS: tl.constexpr = bins.shape[0] // 32
    lane, warp = tl.arange(0, 32)[None, None, :], tl.arange(0, WARPS)[:, None]
    own, every = bins.reshape(1, WARPS, 32), tl.arange(0, width(E) // 32)[:, None, None] * 32 + lane
    words = tl.sum(tl.where(own < E, 1 << lane, 0), 2, keep_dims=True)
    for digit in tl.static_range(log2(width(E))):
        ones = tl.sum((own >> digit & 1) << lane, 2, keep_dims=True)
        words &= ones ^ (every >> digit & 1) - 1

    place, expert = tl.arange(0, WARPS * 32)[None, :], tl.arange(0, width(E))[None, :]
    earlier = tl.where(warp == place // 32, (1 << place % 32) - 1, tl.where(warp < place // 32, -1, 0))
    equals = look_up(words, (bins[None, :] // 32 * WARPS + warp) * 32 + bins[None, :] % 32)
    members = look_up(words, (expert // 32 * WARPS + warp) * 32 + expert % 32)
    return tl.sum(count_bits(equals & earlier), 0), tl.sum(count_bits(members), 0)


@triton.jit
def count_block(
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    numbers: tl.tensor,
    counts: tl.tensor,
    span: tl.tensor,
    WARPS: tl.constexpr,
) -> None:
    """Numbers the routes of this program's `span` tokens within their bins, and stores its column of `counts`."""
    BINS: tl.constexpr = width(SIZES.local)
    TILE: tl.constexpr = 32 * WARPS
    source = Source(*source)  # in a loop, Triton 3.6 loses the constants of a nested tuple that is not rebuilt
    start = tl.program_id(0) * span * SIZES.top_k
    end = tl.minimum(start + span * SIZES.top_k, T * SIZES.top_k)
    seen = tl.zeros([BINS], tl.int32)
    bins = load_bins(source, start + tl.arange(0, TILE), end, offset, SIZES)
    for first in range(start, end, TILE):
        route = first + tl.arange(0, TILE)
        following = load_bins(source, route + TILE, end, offset, SIZES)  # early, to hide the latency
        number, found = _number_tile(bins, SIZES.local)
        tl.store(numbers + route, look_up(seen, bins) + number, route < end)
        seen += found
        bins = following
    tl.store(counts + tl.arange(0, BINS) * BLOCKS + tl.program_id(0), seen)


@triton.jit(do_not_specialize=["T", "offset", "span"])
def count_routes(
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    numbers: tl.tensor,
    counts: tl.tensor,
    span: tl.tensor,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    release_next(PDL)
    count_block(source, T, offset, SIZES, numbers, counts, span, WARPS)


@triton.jit
def load_share(
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    numbers: tl.tensor,
    counts: tl.tensor,
    span: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """This program's share of a block of `span` tokens, and the routes of each expert in all blocks.

    Returns the routes, which of them exist, their bins, their numbers among all routes of the bin, and those totals.
    Launch with `maxnreg=128`, or ptxas saves registers by loading the counts a few at a time.
    """
    BINS: tl.constexpr = width(SIZES.local)
    STEP: tl.constexpr = min(BLOCKS, 16384 // BINS)
    own = tl.program_id(0) % BLOCKS
    route = own * span * SIZES.top_k + tl.program_id(0) // BLOCKS * SHARE + tl.arange(0, SHARE)
    end = tl.minimum((own + 1) * span, T) * SIZES.top_k
    bins, number = load_bins(source, route, end, offset, SIZES), tl.load(numbers + route, route < end, 0)
    totals, before = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    tl.debug_barrier()  # or ptxas puts those loads off until the counts are in, and waits a second time
    for first in range(0, tl.minimum(T, BLOCKS), STEP):
        block = first + tl.arange(0, STEP)[None, :]
        part = tl.load(counts + tl.arange(0, BINS)[:, None] * BLOCKS + block, block // SECTOR * SECTOR * span < T, 0)
        totals += tl.sum(part, 1)
        before += tl.sum(tl.where(block < own, part, 0), 1)
    return route, route < end, bins, number + look_up(before, bins), totals


@triton.jit
def store_offsets(offsets: tl.tensor, ends: tl.tensor, E: tl.constexpr) -> None:
    expert = tl.arange(0, ends.shape[0])
    tl.store(offsets, 0)
    tl.store(offsets + 1 + expert, ends, expert < E)


@triton.jit
def owners(items: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """The expert whose range holds each item; past the last range, the length of `ends`."""
    owner = tl.zeros_like(items)
    for digit in tl.static_range(log2(ends.shape[0]) - 1, -1, -1):
        owner += (look_up(ends, owner + (1 << digit) - 1) <= items).to(tl.int32) << digit
    return owner + (look_up(ends, owner) <= items).to(tl.int32)


@triton.jit(do_not_specialize=["T", "offset", "span", "zeros"])
def place_routes(
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    out: Sorted,
    counts: tl.tensor,
    span: tl.tensor,
    zeros: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Turns the numbers in `out.rows` into rows."""
    release_next(PDL)
    await_previous(PDL)
    E: tl.constexpr = SIZES.local
    route, live, bins, number, totals = load_share(source, T, offset, SIZES, out.rows, counts, span)
    ends = tl.cumsum(totals, 0)
    _store(out, route, look_up(ends - totals, bins) + number, bins, live, E)
    if tl.program_id(0) == 0:
        store_offsets(out.offsets, ends, E)
    if out.zero is not None:
        fill(out.zero, zeros, 0, 512)


def allocate_blocks(ids: torch.Tensor, num_experts: int, warps: int, step: int = 1) -> Blocks:
    """The tokens in a block are a multiple of `step`."""
    tokens, top_k = ids.shape
    span = max(-(-tokens // TUNING.blocks), 32 * warps // top_k)
    span += -span % step
    blocks, shares = -(-tokens // span), -(-span * top_k // SHARE.value)
    counts = ids.new_empty((whole_warps(num_experts), BLOCKS.value), dtype=torch.int32)
    return Blocks(blocks + -blocks % SECTOR.value, (shares - 1) * BLOCKS.value + blocks, span, counts)


def counts_bytes(routes: int, num_experts: int) -> int:
    """At least the size of a plan's offsets, and of the counts that it is made from."""
    return 4 * whole_warps(num_experts) * (2 if routes <= TUNING.few_routes[-1] else 2 + BLOCKS.value)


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
    blocks = allocate_blocks(out.rows, job.sizes.local, TUNING.warps)
    ids = (job.source, job.tokens, job.offset, job.sizes)
    counting = (*ids, out.rows, blocks.counts, blocks.tokens, TUNING.warps, pdl)
    launch(count_routes, blocks.counting, *counting, num_warps=TUNING.warps, launch_pdl=pdl)
    placing = (*ids, out, blocks.counts, blocks.tokens, zeros, pdl)
    launch(place_routes, blocks.placing, *placing, num_warps=TUNING.placing_warps, maxnreg=128, launch_pdl=pdl)
    return Plan(out.offsets, out.routes, out.rows)


def plan(
    expert_ids: torch.Tensor,
    num_experts: int,
    placement: Placement | None,
    gpu: Gpu | None,
    zero: torch.Tensor | None = None,
) -> Plan:
    """`num_experts` are held here. `zero`, contiguous int32, is cleared in passing."""
    job, pdl = job_for(expert_ids, num_experts, placement), chained(gpu)
    for tile in TUNING.few_routes:
        if expert_ids.numel() <= tile:
            return _sort_few(job, zero, tile, min(16, tile // 64), pdl)
    return _sort_many(job, zero, pdl)


def route_and_plan(
    routing: Routing | Gating,
    num_experts: int,
    placement: Placement | None,
    gpu: Gpu | None,
    zero: torch.Tensor | None = None,
) -> tuple[Routing, Plan]:
    """At most three launches. A `Routing` comes back as it is."""
    if isinstance(routing, Routing):
        return routing, plan(routing.expert_ids, num_experts, placement, gpu, zero)
    router, (tokens, experts), pdl = routing.router, routing.logits.shape, chained(gpu)
    warps = max(4, power_of_two(tokens))
    tile = warps * whole_warps(router.top_k)
    if tile > 1024 or warps * whole_warps(experts, router.num_groups) > TUNING.fused_scores:
        chosen = route(routing, gpu)
        return chosen, plan(chosen.expert_ids, num_experts, placement, gpu, zero)
    gate = gate_of(routing)
    job = job_for(gate.ids, num_experts, placement)._replace(gate=gate, router=router)
    return Routing(gate.ids, gate.weights), _sort_few(job, zero, tile, warps, pdl)
