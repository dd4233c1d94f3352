"""The sort by expert, with each expert's rows padded to whole tiles. vLLM calls a tile a block."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...backends.common.launch import launch
from ...backends.common.pdl import await_previous, chained, release_next
from ...backends.common.sorting.bins import Sizes, Source, load_bins
from ...backends.common.sorting.counting import BLOCKS, PLACING_WARPS, allocate_blocks, count_block, load_share
from ...backends.common.sorting.primitives import count_positive, fill, look_up, owners
from ...backends.common.strided import Strided, strided
from ...device import Gpu
from ...schedule import padded_rows

FEW = tl.constexpr(64)  # routes that one program aligns
COUNTING_WARPS = 4  # fewer than the layer's sort has, which sees no small batches
TILES = tl.constexpr(512)  # tiles whose experts a program finds at once


class Aligned(NamedTuple):
    routes: torch.Tensor
    experts: torch.Tensor  # of each tile
    rows: torch.Tensor  # how many are in use, padding included


@triton.jit
def _rename(expert: tl.tensor, live: tl.tensor, names: Strided | None) -> tl.tensor:
    if names is not None:
        expert = tl.load(names.data + expert.to(tl.int64) * names.column_stride, live, -1).to(tl.int32)
    return tl.where(live, expert, -1)


@triton.jit
def _count_earlier_equals(bins: tl.tensor) -> tl.tensor:
    place = tl.arange(0, FEW)
    keys = (bins * 2 * FEW + place).to(tl.float32)  # an earlier equal's key is less by 1 to FEW - 1
    others = tl.gather(keys, place, 0)  # through shared memory, or each thread would load and bin them all again
    return count_positive(FEW.value // 2 - tl.abs((keys - FEW // 2)[None, :] - others[:, None]))


@triton.jit(do_not_specialize=["routes", "size"])
def align_few_routes(
    source: Source,
    names: Strided | None,
    out: Aligned,
    routes: tl.tensor,
    size: tl.tensor,
    SIZES: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Compares routes with routes only, so the number of experts costs nothing."""
    route = tl.arange(0, FEW)
    bins = load_bins(source, route, routes, 0, SIZES)
    fill(out.routes, size, routes, 512)
    fill(out.experts, tl.cdiv(size, B), -1, 128)
    here = bins < SIZES.local
    expert = _rename(bins, here, names)
    number = _count_earlier_equals(bins)
    opens_tile = here & (number % B == 0)
    keys = (bins * FEW + route).to(tl.float32)
    openers = tl.gather(tl.where(opens_tile, keys, float("inf")), route, 0)
    tile = count_positive((keys + 1)[None, :] - openers[:, None]) - 1
    tl.debug_barrier()  # other threads filled what is overwritten here
    tl.store(out.routes + tile * B + number % B, route, here)
    tl.store(out.experts + tile, expert, opens_tile)
    tl.store(out.rows, tl.sum(opens_tile.to(tl.int32)) * B)


@triton.jit(do_not_specialize=["size", "T", "span"])
def count_and_pad(
    source: Source,
    padded: tl.tensor,
    size: tl.tensor,
    numbers: tl.tensor,
    counts: tl.tensor,
    T: tl.tensor,
    span: tl.tensor,
    SIZES: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    fill(padded, size, T * SIZES.top_k, 2048)
    count_block(source, T, 0, SIZES, numbers, counts, span, WARPS)


@triton.jit(do_not_specialize=["tiles", "T", "span"])
def place_aligned(
    source: Source,
    names: Strided | None,
    out: Aligned,
    tiles: tl.tensor,
    numbers: tl.tensor,
    counts: tl.tensor,
    T: tl.tensor,
    span: tl.tensor,
    SIZES: tl.constexpr,
    B: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_previous(PDL)
    E: tl.constexpr = SIZES.local
    route, _, bins, number, totals = load_share(source, T, 0, SIZES, numbers, counts, span)
    lengths = tl.cdiv(totals, B)
    ends = tl.cumsum(lengths, 0)
    tl.store(out.routes + look_up(ends - lengths, bins) * B + number, route, bins < E)
    for first in range(tl.program_id(0) * TILES, tiles, tl.num_programs(0) * TILES):
        tile = first + tl.arange(0, TILES)
        expert = owners(tile, ends)
        tl.store(out.experts + tile, _rename(expert, expert < E, names), tile < tiles)
    expert = tl.arange(0, ends.shape[0])
    tl.store(out.rows + expert - (E - 1), ends * B, (expert == E - 1) & (tl.program_id(0) == 0))


def align(
    ids: torch.Tensor,
    block_size: int,
    num_experts: int,
    whole_tiles: bool,
    map_before: torch.Tensor | None,
    map_after: torch.Tensor | None,
    gpu: Gpu | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    size = padded_rows(ids.numel(), num_experts, block_size, whole_tiles)
    (tokens, top_k), tiles = ids.shape, -(-size // block_size)
    routes, sizes = tokens * top_k, Sizes(top_k, num_experts, num_experts)
    padded = ids.new_empty(size, dtype=torch.int32)
    out = Aligned(padded, padded.new_empty(tiles), padded.new_empty(1))
    source = Source(strided(ids), None if map_before is None else strided(map_before))
    names = None if map_after is None else strided(map_after)
    if routes <= FEW.value:
        launch(align_few_routes, 1, source, names, out, routes, size, sizes, block_size, num_warps=8)
    else:
        blocks = allocate_blocks(ids, num_experts, COUNTING_WARPS)
        numbers, pdl = padded.new_empty(routes), chained(gpu)
        counting = (source, padded, size, numbers, blocks.counts, tokens, blocks.tokens, sizes, COUNTING_WARPS, pdl)
        launch(count_and_pad, blocks.counting, *counting, num_warps=COUNTING_WARPS)
        programs = max(blocks.placing, min(-(-tiles // TILES.value), BLOCKS.value))
        placing = (source, names, out, tiles, numbers, blocks.counts, tokens, blocks.tokens, sizes, block_size, pdl)
        launch(place_aligned, programs, *placing, num_warps=PLACING_WARPS, maxnreg=128, launch_pdl=pdl)
    return out.routes, out.experts, out.rows
