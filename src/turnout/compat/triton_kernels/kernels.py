"""`routing` in two launches: those of the counting sort, with the choice before and the tile tables after."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...backends.common.launch import launch
from ...backends.common.padding import padded, width
from ...backends.common.pdl import await_previous, chained, release_next
from ...backends.common.routing import load_rows, load_slots, softmax, tokens_per_warp
from ...backends.common.sorting import counting
from ...backends.common.sorting.bins import Sizes, Source
from ...backends.common.sorting.counting import COUNTING_WARPS, PLACING_WARPS, count_block, load_share, store_offsets
from ...backends.common.sorting.primitives import look_up, owners
from ...backends.common.strided import Strided, address, strided
from ...backends.common.topk import choose, is_short
from ...device import Gpu
from ...routing import Router
from ...schedule import most_tiles
from .records import TILE_SIZES, Request, Tables

LEVELS = tl.constexpr(len(TILE_SIZES))  # each doubles the size before it
SMALLEST_TILE = tl.constexpr(TILE_SIZES[0])
TILES = tl.constexpr(512)  # tiles whose experts a program finds at once


class Choice(NamedTuple):
    """The contiguous [T, K] results of the choice, and what limits it."""

    ids: torch.Tensor
    weights: torch.Tensor
    live_rows: torch.Tensor | None


@triton.jit
def _round_for(pointer: tl.tensor, values: tl.tensor) -> tl.tensor:
    return values.to(pointer.dtype.element_ty).to(tl.float32)


@triton.jit
def _pick(
    logits: Strided,
    given_ids: Strided | None,
    token: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens' ids, -1 where dropped, and their weights, in the slots that triton_kernels gives them."""
    E: tl.constexpr = SIZES.total
    SLOTS: tl.constexpr = max(2, padded(SIZES.top_k))
    slot = tl.arange(0, SLOTS)[None, :]
    used = slot < SIZES.top_k
    row = load_rows(logits, token, E, 1)
    if given_ids is None:
        # A softmax that comes first is rounded to the logits' type before it is ranked, which makes ties.
        keys = row if ROUTER.renormalize else _round_for(logits.data, softmax(row, row))
        ids = tl.sort(tl.where(used, choose(keys, E, ROUTER, SLOTS, is_short(logits.data.dtype))[0], E), 1)
    else:
        ids = tl.load(address(given_ids, token[:, None], slot), used, 0).to(tl.int64)
        ids = tl.where(used & (ids >= 0) & (ids < E), ids, E).to(tl.int32)
        if SIZES.local < E:  # the kept ones go first
            ids = tl.gather(ids, tl.sort(tl.where(ids < SIZES.local, slot, SLOTS + slot), 1) % SLOTS, 1)
    chosen = load_slots(logits, token, ids, ids < E)
    return tl.where(ids < SIZES.local, ids, -1), softmax(chosen, chosen if ROUTER.renormalize else row)


@triton.jit(do_not_specialize=["T", "live_rows", "span"])
def pick_and_count(
    logits: Strided,
    given_ids: Strided | None,
    choice: Choice,
    numbers: tl.tensor,
    counts: tl.tensor,
    T: tl.tensor,
    live_rows: tl.tensor,
    span: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    K: tl.constexpr = SIZES.top_k
    if choice.live_rows is not None:
        live_rows = tl.load(choice.live_rows)
    start = tl.program_id(0) * span
    for first in range(start, tl.minimum(start + span, T), ROWS):
        token = first + tl.arange(0, ROWS)
        ids, weights = _pick(logits, given_ids, tl.minimum(token, T - 1), SIZES, ROUTER)
        slot = tl.arange(0, ids.shape[1])[None, :]
        route, exists = token[:, None] * K + slot, (token[:, None] < T) & (slot < K)
        tl.store(choice.ids + route, tl.where(token[:, None] < live_rows, ids, -1), exists)
        tl.store(choice.weights + route, weights, exists)
    tl.debug_barrier()  # other warps read the ids back
    source = Source(Strided(choice.ids, tl.constexpr(K), tl.constexpr(1)), None)
    count_block(source, T, 0, SIZES, numbers, counts, span, WARPS)


@triton.jit(do_not_specialize=["T", "span", "tiles", "map_stride"])
def place_and_tile(
    source: Source,
    out: Tables,
    weights: tl.tensor,
    counts: tl.tensor,
    T: tl.tensor,
    span: tl.tensor,
    tiles: tl.tensor,
    map_stride: tl.tensor,
    SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program places a share of the routes, and fills a part of the tables for one tile size."""
    await_previous(PDL)
    E: tl.constexpr = SIZES.local
    route, live, bins, number, totals = load_share(source, T, 0, SIZES, out.rows, counts, span)
    weight = tl.load(weights + route, live, 0.0)
    ends = tl.cumsum(totals, 0)
    row = look_up(ends - totals, bins) + number
    tl.store(out.rows + route, tl.where(bins < E, row, -1), live)
    tl.store(out.routes + row, route, bins < E)
    tl.store(out.sorted_weights + row, weight, bins < E)
    unused = live & (route >= tl.sum(totals))
    tl.store(out.routes + route, -1, unused)
    tl.store(out.sorted_weights + route, 0.0, unused)
    if tl.program_id(0) == 0:
        expert = tl.arange(0, width(E))
        tl.store(out.totals + expert, totals, expert < E)
        store_offsets(out.offsets, ends, E)

    level, part = tl.program_id(0) % LEVELS, tl.program_id(0) // LEVELS
    lengths = (tl.cdiv(totals, SMALLEST_TILE) + (1 << level) - 1) >> level
    tile_ends = tl.cumsum(lengths, 0)
    if part == 0:
        store_offsets(out.tile_offsets + level * (E + 1), tile_ends, E)
    for first in range(part * TILES, tiles, tl.num_programs(0) // LEVELS * TILES):
        tile = first + tl.arange(0, TILES)
        owner = owners(tile, tile_ends)
        entry = ((tile - look_up(tile_ends - lengths, owner)) << 16) + owner
        tl.store(out.tile_map + level * map_stride + tile, tl.where(owner < E, entry, -1), tile < tiles)


def tabulate(logits: torch.Tensor, request: Request, gpu: Gpu | None) -> Tables:
    (tokens, total), (top_k, softmax_first, given_ids, kept, live_rows) = logits.shape, request
    routes, levels, pdl = tokens * top_k, len(TILE_SIZES), chained(gpu)
    tiles = most_tiles(routes, kept, TILE_SIZES[0])
    stride = -(-tiles // 4) * 4  # keeps each map 16-byte aligned, or matmul_ogs would compile again as T changes
    ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
    out = Tables(
        sorted_weights=logits.new_empty(routes),
        ids=ids,
        routes=ids.new_empty(routes),
        rows=ids.new_empty(routes),
        totals=ids.new_empty(kept),
        offsets=ids.new_empty(kept + 1),
        tile_offsets=ids.new_empty((levels, kept + 1)),
        tile_map=ids.new_empty_strided((levels, tiles), (stride, 1)),
    )
    on_device, count = (live_rows, 0) if isinstance(live_rows, torch.Tensor) else (None, live_rows)
    count = tokens if count is None else count
    rows = COUNTING_WARPS * tokens_per_warp(total, most=8)
    choice = Choice(ids, logits.new_empty(routes), on_device)
    blocks = counting.allocate_blocks(ids, kept, COUNTING_WARPS, rows)

    inputs = (strided(logits), None if given_ids is None else strided(given_ids))
    source, sizes = Source(strided(ids), None), Sizes(top_k, kept, total)
    constants = (sizes, _router(top_k, softmax_first), rows, COUNTING_WARPS, pdl)
    picking = (*inputs, choice, out.rows, blocks.counts, tokens, count, blocks.tokens, *constants)
    launch(pick_and_count, blocks.counting, *picking, num_warps=COUNTING_WARPS)
    parts = max(-(-blocks.placing // levels), min(-(-tiles // TILES.value), counting.BLOCKS_IN_USE // levels))
    placing = (source, out, choice.weights, blocks.counts, tokens, blocks.tokens, tiles, stride, sizes, pdl)
    launch(place_and_tile, parts * levels, *placing, num_warps=PLACING_WARPS, maxnreg=128, launch_pdl=pdl)
    return out


@cache
def _router(top_k: int, softmax_first: bool) -> Router:
    return Router(top_k, renormalize=not softmax_first)
