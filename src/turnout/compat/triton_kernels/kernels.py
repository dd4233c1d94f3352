"""`routing` in two launches: those of the counting sort, with the choice before and the tile tables after."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...backends.triton import sorting
from ...backends.triton.launch import launch
from ...backends.triton.pdl import await_previous, chained, release_next
from ...backends.triton.routing import ABSENT, Strided, address, choose, load_rows, softmax, strided, take_best, width
from ...backends.triton.sorting import Sizes, Source, count_block, load_share, look_up, owners, store_offsets
from ...device import Gpu
from ...routing import Router
from .records import TILE_SIZES, Request, Tables, most_tiles

LEVELS = tl.constexpr(len(TILE_SIZES))  # each doubles the size before it
SMALLEST_TILE = tl.constexpr(TILE_SIZES[0])
TILES = tl.constexpr(64)  # tiles whose experts a program finds at once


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
    slot = tl.arange(0, width(SIZES.top_k))[None, :]
    used = slot < SIZES.top_k
    row = load_rows(logits, token, E, 1)
    if given_ids is None:
        # A softmax that comes first is rounded to the logits' type before it is ranked, which makes ties.
        keys = row if ROUTER.renormalize else _round_for(logits.data, softmax(row, row))
        ids, weights = choose(keys, None, E, ROUTER)
        valid, precedence = used, -ids
    else:
        ids = tl.load(address(given_ids, token[:, None], slot), used, 0).to(tl.int64)
        valid = used & (ids >= 0) & (ids < E)
        weights = tl.load(address(logits, token[:, None], ids), valid, 0.0).to(tl.float32)
        if not ROUTER.renormalize:
            weights = softmax(weights, row)
        precedence = (valid & (ids < SIZES.local)).to(tl.int32)
    if ROUTER.renormalize:
        weights = tl.where(valid, weights, -float("inf"))
        weights = softmax(weights, weights)
    ids = tl.where(valid & (ids < SIZES.local), ids, -1).to(tl.int32)
    if given_ids is None or SIZES.local < E:
        order = take_best(tl.where(used, precedence, ABSENT), None, SIZES.top_k)[0]
        ids, weights = tl.gather(ids, order, 1), tl.gather(weights, order, 1)
    return ids, weights


@triton.jit(do_not_specialize=["T", "live_rows", "span"])
def pick_and_count(
    logits: Strided,
    given_ids: Strided | None,
    choice: Choice,
    tags: tl.tensor,
    counts: tl.tensor,
    T: tl.tensor,
    live_rows: tl.tensor,
    span: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    K: tl.constexpr = SIZES.top_k
    if choice.live_rows is not None:
        live_rows = tl.load(choice.live_rows)
    start, slot = tl.program_id(0) * span, tl.arange(0, width(K))[None, :]
    for first in range(start, tl.minimum(start + span, T), ROWS):
        token = first + tl.arange(0, ROWS)
        ids, weights = _pick(logits, given_ids, tl.minimum(token, T - 1), SIZES, ROUTER)
        route, exists = token[:, None] * K + slot, (token[:, None] < T) & (slot < K)
        tl.store(choice.ids + route, tl.where(token[:, None] < live_rows, ids, -1), exists)
        tl.store(choice.weights + route, weights, exists)
    tl.debug_barrier()  # other warps read the ids back
    source = Source(Strided(choice.ids, tl.constexpr(K), tl.constexpr(1)), None)
    count_block(source, T, 0, SIZES, tags, counts, span, TILE)


@triton.jit(do_not_specialize=["routes", "span", "tiles", "map_stride"])
def place_and_tile(
    out: Tables,
    weights: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    span: tl.tensor,
    tiles: tl.tensor,
    map_stride: tl.tensor,
    E: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program places a share of the routes, and fills a part of the tables for one tile size."""
    await_previous(PDL)
    route, live, bins, number, totals = load_share(out.rows, counts, routes, span, E)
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
    routes, levels, tuning, pdl = tokens * top_k, len(TILE_SIZES), sorting.TUNING, chained(gpu)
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
    on_device, count = (None, live_rows) if isinstance(live_rows, int) else (live_rows, 0)
    choice, blocks = Choice(ids, logits.new_empty(routes), on_device), sorting.allocate_blocks(ids, kept)

    inputs = (strided(logits), None if given_ids is None else strided(given_ids))
    constants = (Sizes(top_k, kept, total), _router(top_k, softmax_first), tuning.warps, tuning.tile, pdl)
    counting = (*inputs, choice, out.rows, blocks.counts, tokens, count, blocks.tokens, *constants)
    launch(pick_and_count, blocks.counting, *counting, num_warps=tuning.warps)
    parts = max(-(-blocks.placing // levels), min(-(-tiles // TILES.value), tuning.blocks // levels))
    placing = (out, choice.weights, blocks.counts, routes, blocks.tokens * top_k, tiles, stride, kept, pdl)
    launch(place_and_tile, parts * levels, *placing, num_warps=16, launch_pdl=pdl)
    return out


@cache
def _router(top_k: int, softmax_first: bool) -> Router:
    return Router(top_k, renormalize=not softmax_first)
