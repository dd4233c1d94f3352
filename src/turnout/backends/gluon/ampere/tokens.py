"""Gathering a tile's tokens into shared memory. A turn's are copied while those of the turn before are multiplied."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..fragments import GRANULE
from ..intrinsics import async_load, opaque
from ..tiled.queue import routes_of
from ..tiled.records import Gemm, Worklist, WorkTile

UNIT = gl.constexpr(8)  # values in 16 bytes


class Feed(NamedTuple):
    x: Any
    starts: Any  # for each chunk, where each thread starts to copy: in units, so that one register reaches 32 GiB
    buffers: Any  # for each chunk of each granule: two turns'. Triton puts a barrier between two uses of one allocation


@gluon.constexpr_function
def rows_layout(warps: int) -> gl.BlockedLayout:
    """16 bytes for each thread, and 128 of a row side by side."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def source_rows(tile: WorkTile, gemm: Gemm, work: Worklist, row: gl.tensor) -> gl.tensor:
    """Past the tile's end the last row repeats, which needs no mask and is never stored."""
    if gemm.fusion.gather:
        source = routes_of(work, tile, row) // work.per_input_row
    else:
        source = tile.first_row + gl.minimum(row, tile.rows - 1)
    return source


@gluon.constexpr_function
def _buffer_layout(k_width: int) -> gl.SwizzledSharedLayout:
    """To miss each other's banks with 8 inputs a lane, neighbouring tokens must swap whole halves of their lines."""
    return gl.SwizzledSharedLayout(32, 1, 2, [1, 0]) if k_width == 8 else gl.SwizzledSharedLayout(8, 1, 8, [1, 0])


@gluon.jit
def open_feed(
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    CHUNKS: gl.constexpr,
    ROWS: gl.constexpr,
    GRANULES: gl.constexpr,
    K_WIDTH: gl.constexpr,
) -> Feed:
    LAYOUT: gl.constexpr = rows_layout(gl.num_warps())
    in_line = gl.arange(0, GRANULE, gl.SliceLayout(0, LAYOUT))[None, :] // UNIT
    starts, buffers = (), ()
    for chunk in gl.static_range(CHUNKS):
        rows = source_rows(tile, gemm, work, chunk * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))
        starts += (opaque(rows[:, None] * (gemm.x_stride // UNIT) + in_line),)
    for _ in gl.static_range(GRANULES * CHUNKS):
        buffers += (gl.allocate_shared_memory(gemm.x.dtype.element_ty, [2, ROWS, GRANULE], _buffer_layout(K_WIDTH)),)
    return Feed(gemm.x, starts, buffers)


@gluon.jit
def copy_turn(feed: Feed, turn: gl.tensor, INPUTS: gl.constexpr) -> None:
    """Past the inputs' end it is zeros."""
    CHUNKS: gl.constexpr = len(feed.starts)
    GRANULES: gl.constexpr = len(feed.buffers) // CHUNKS
    column = gl.arange(0, GRANULE, gl.SliceLayout(0, feed.starts[0].type.layout))[None, :]
    for chunk in gl.static_range(CHUNKS):
        for granule in gl.static_range(GRANULES):
            first = gl.to_tensor(turn * (GRANULES * GRANULE))
            units = feed.starts[chunk] + opaque(first // UNIT)  # or each row would keep a 64-bit address
            source = feed.x + units.to(gl.uint32).to(gl.int64) * UNIT + (granule * GRANULE + column % UNIT)
            inside = first + granule * GRANULE + (column // UNIT * UNIT if INPUTS % GRANULE else 0 * column) < INPUTS
            source = gl.max_contiguous(gl.multiple_of(source, [16, 16]), [1, UNIT])
            async_load(feed.buffers[granule * CHUNKS + chunk].index(turn & 1), source, inside)
    async_copy.commit_group()
