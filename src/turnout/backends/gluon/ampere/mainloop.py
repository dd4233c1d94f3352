"""A tile's product. Weights go from memory straight into mma's registers, a turn ahead, as on the streamed path.

No two warps read the same weights, so shared memory holds only tokens. A turn of the loop takes one or two items of 128
inputs, in steps of 32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ...common.ordering import keep_order
from ..fragments import ITEM_K, STRIP, item_numbers
from ..intrinsics import load_acquire
from ..operands import FlatMatrix
from ..tiled.records import Gemm, Worklist, WorkTile
from .fragments import product_layout, token_operand, weight_operands
from .tilings import HALF_N
from .tokens import Feed, copy_turn, open_feed
from .units import first_unit, next_unit, times


@gluon.jit
def multiply(
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    awaited: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    PRODUCT: gl.constexpr,
    TILING: gl.constexpr,
    I: gl.constexpr,
) -> gl.tuple:
    """The low and the high sums of each chunk, by the first width from the I-th on that holds the rows.

    The inputs are read once the expert's counter has reached `awaited`, if that is given.
    """
    if len(TILING.block_ms) == I + 1 or tile.rows <= TILING.block_ms[I]:
        sums = _multiply(tile, gemm, work, awaited, LOAD, DECODE, PRODUCT, TILING, I)
        for _ in gl.static_range(len(sums), 2 * TILING.block_ms[-1] // TILING.chunk):
            sums += (gl.zeros_like(sums[0]),)
    else:
        sums = multiply(tile, gemm, work, awaited, LOAD, DECODE, PRODUCT, TILING, I + 1)
    return sums


@gluon.jit
def _multiply(
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    awaited: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    PRODUCT: gl.constexpr,
    TILING: gl.constexpr,
    I: gl.constexpr,
) -> gl.tuple:
    CHUNKS: gl.constexpr = TILING.block_ms[I] // TILING.chunk
    CODEC: gl.constexpr = PRODUCT.codec
    ITEMS: gl.constexpr = TILING.block_ks[I] // ITEM_K  # in a turn
    RESCALES: gl.constexpr = CODEC.block_scaled or CODEC.split_scales
    weights = _load_turn(tile, gemm, 0, ITEMS, LOAD, PRODUCT)
    feed = open_feed(tile, gemm, work, CHUNKS, TILING.chunk, 2 * ITEMS, CODEC.k_width)
    if awaited is not None:
        while load_acquire(work.counters + 1 + tile.expert) < awaited:
            pass
    zeros = gl.full([HALF_N, TILING.chunk], 0, gl.float32, product_layout(gl.num_warps()))
    sums = ()
    for _ in gl.static_range(CHUNKS):
        sums += (zeros, zeros)
    copy_turn(feed, 0, PRODUCT.inputs)

    units = (first_unit(zeros), first_unit(zeros)) if RESCALES else ()
    for turn in range((PRODUCT.inputs + ITEMS * ITEM_K - 1) // (ITEMS * ITEM_K)):
        async_copy.wait_group(0)
        copy_turn(feed, turn + 1, PRODUCT.inputs)
        items, tokens = weights, (token_operand(feed.buffers[0], turn, 0, CODEC),)
        for step in gl.static_range(4 * ITEMS):
            changes = ()
            if RESCALES and step % 4 == 0:
                units = next_unit(units[0], items[step // 4][0], CODEC), next_unit(units[1], items[step // 4][1], CODEC)
                changes = units[0].change, units[1].change
            operands = weight_operands(items[step // 4], step % 4, gemm.x.dtype.element_ty, DECODE, CODEC)
            if step == TILING.load_at:  # all go at once, as a turn begins by waiting for every load
                weights = _load_turn(tile, gemm, (turn + 1) * ITEMS, ITEMS, LOAD, PRODUCT)
            sums, tokens = _add_step(sums, changes, operands, tokens, feed, turn, step, PRODUCT)
    async_copy.wait_group(0)  # the last copy writes zeros, and the epilogue takes over its memory
    return times(sums, (units[0].size, units[1].size)) if RESCALES else sums


@gluon.jit
def _add_step(
    sums: gl.tuple,
    changes: gl.tuple,
    weights: gl.tuple,
    tokens: gl.tuple,
    feed: Feed,
    turn: gl.tensor,
    STEP: gl.constexpr,
    PRODUCT: gl.constexpr,
) -> gl.tuple:
    """The product of 32 inputs, a chunk at a time. Each chunk's tokens are loaded beside the product before."""
    CHUNKS: gl.constexpr = len(feed.starts)
    STEPS: gl.constexpr = 2 * len(feed.buffers) // CHUNKS
    CODEC: gl.constexpr = PRODUCT.codec
    added = ()
    for chunk in gl.static_range(CHUNKS):
        if CHUNKS > 1 and chunk * sums[0].shape[1] % 32 == 0 and (chunk > 0 or STEP > 0):
            keep_order()  # left alone, ptxas loads so early that it spills
        if chunk + 1 < CHUNKS:
            tokens += (token_operand(feed.buffers[STEP // 2 * CHUNKS + chunk + 1], turn, STEP % 2, CODEC),)
        elif STEP + 1 < STEPS:
            tokens += (token_operand(feed.buffers[(STEP + 1) // 2 * CHUNKS], turn, (STEP + 1) % 2, CODEC),)
        pair = times(sums[2 * chunk : 2 * chunk + 2], changes)
        added += (mma_v2(weights[0], tokens[chunk], pair[0]), mma_v2(weights[1], tokens[chunk], pair[1]))
    return added, tokens[CHUNKS:]


@gluon.jit
def _load_turn(
    tile: WorkTile, gemm: Gemm, first: gl.tensor, ITEMS: gl.constexpr, LOAD: gl.constexpr, PRODUCT: gl.constexpr
) -> gl.tuple:
    """The low and the high half of each item from `first` on."""
    items, second = (), tile.column + (0 if gemm.fusion.gated else HALF_N)
    for i in gl.static_range(ITEMS):
        low = _load_half(gemm.low, tile.expert, tile.column, gemm.outputs, first + i, LOAD, PRODUCT)
        items += ((low, _load_half(gemm.high, tile.expert, second, gemm.outputs, first + i, LOAD, PRODUCT)),)
    return items


@gluon.jit
def _load_half(
    matrix: FlatMatrix,
    expert: gl.tensor,
    column: gl.tensor,
    outputs: gl.tensor,
    block: gl.tensor,
    LOAD: gl.constexpr,
    PRODUCT: gl.constexpr,
) -> gl.tuple:
    """Past the matrix's end its last strip repeats."""
    strip = item_numbers()
    output, block = gl.minimum(column + strip * STRIP, outputs - STRIP), block + 0 * strip
    live = block * ITEM_K < PRODUCT.inputs
    return LOAD(matrix, expert + 0 * strip, output, block, live, PRODUCT.inputs, gl.constexpr(PRODUCT.codec))
