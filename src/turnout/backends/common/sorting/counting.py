"""A counting sort, in two launches.

`count_routes` numbers the routes of each bin within a block, and leaves the block's counts. `place_routes` adds up the
counts, and so learns where the block's part of each bin starts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....schedule import Plan
from ..launch import launch
from ..padding import log2, whole_warps, width
from ..pdl import await_previous, pass_on, release_fenced
from .bins import Job, Sorted, Source, allocate, load_bins, store_rows
from .primitives import count_bits, fill, look_up

BLOCKS = tl.constexpr(128)  # the most there is room for; placing any route takes the counts of all
BLOCKS_IN_USE = BLOCKS.value  # tests lower it, so that small batches make long blocks
SECTOR = tl.constexpr(8)  # blocks come in multiples of this, so that their counts can be loaded as vectors
SHARE = tl.constexpr(1024)  # routes that one program places
COUNTING_WARPS = 8  # a program numbers a route per thread at a time
PLACING_WARPS = 16


class Blocks(NamedTuple):
    """How a counting sort is cut up."""

    counting: int  # programs of the first launch, one per block
    placing: int  # programs of the second
    tokens: int  # per block
    counts: torch.Tensor  # [width(experts), BLOCKS], so that a sum over blocks stays within a warp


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
    pass_on(PDL)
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
    release_fenced(PDL)
    await_previous(PDL)
    E: tl.constexpr = SIZES.local
    route, live, bins, number, totals = load_share(source, T, offset, SIZES, out.rows, counts, span)
    ends = tl.cumsum(totals, 0)
    store_rows(out, route, look_up(ends - totals, bins) + number, bins, live, E)
    if tl.program_id(0) == 0:
        store_offsets(out.offsets, ends, E)
    if out.zero is not None:
        fill(out.zero, zeros, 0, 512)


def allocate_blocks(ids: torch.Tensor, num_experts: int, warps: int, step: int = 1) -> Blocks:
    """The tokens in a block are a multiple of `step`."""
    tokens, top_k = ids.shape
    span = max(-(-tokens // BLOCKS_IN_USE), 32 * warps // top_k)
    span += -span % step
    blocks, shares = -(-tokens // span), -(-span * top_k // SHARE.value)
    counts = ids.new_empty((whole_warps(num_experts), BLOCKS.value), dtype=torch.int32)
    return Blocks(blocks + -blocks % SECTOR.value, (shares - 1) * BLOCKS.value + blocks, span, counts)


def sort_many(job: Job, zero: torch.Tensor | None, pdl: bool) -> Plan:
    out, zeros = allocate(job, zero)
    blocks = allocate_blocks(out.rows, job.sizes.local, COUNTING_WARPS)
    ids = (job.source, job.tokens, job.offset, job.sizes)
    counting = (*ids, out.rows, blocks.counts, blocks.tokens, COUNTING_WARPS, pdl)
    launch(count_routes, blocks.counting, *counting, num_warps=COUNTING_WARPS, launch_pdl=pdl)
    placing = (*ids, out, blocks.counts, blocks.tokens, zeros, pdl)
    launch(place_routes, blocks.placing, *placing, num_warps=PLACING_WARPS, maxnreg=128, launch_pdl=pdl)
    return Plan(out.offsets, out.routes, out.rows)
