"""The sum over inputs for one tile, [outputs, tokens].

Weights are the left operand. Tokens then take the tensor cores' narrow side, and decoded weights stay in registers.
Wide tiles with scales or codes are multiplied the other way round: see `Tile`.
"""

import triton
import triton.language as tl

from ..common.ordering import keep_order
from .formats.matrix import add_product


@triton.jit
def multiply(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scale: tl.tensor | None,
    x_scale_stride: tl.tensor,
    live: tl.tensor,
    matrices: tl.tuple,
    expert: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    INPUT_ORDER: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    LOAD: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """One sum for each of `matrices`, from output `first` on. `x` and `x_scale` point at rows, which `live` masks."""
    MATRICES: tl.constexpr = FORM.matrices
    STAGES: tl.constexpr = TILE.num_stages
    LAYOUT: tl.constexpr = FORM.layout
    BLOCK_K: tl.constexpr = TILE.block_k
    ROWS: tl.constexpr = min(TILE.block_n // MATRICES, TILE.piece)
    PIECES: tl.constexpr = TILE.block_n // MATRICES // ROWS
    tl.static_assert(MATRICES * PIECES <= 2)
    sums: tl.tuple = ()
    for _ in tl.static_range(MATRICES * PIECES):
        sums += (tl.full([ROWS, TILE.block_m], 0.0, tl.float32),)
    order = INPUT_ORDER(TILE)

    tl.assume(inputs > 0)  # a path around the loop makes ptxas serialise wgmma
    for start in tl.range(0, inputs, BLOCK_K, num_stages=STAGES):  # stated here, it holds for the scales too
        column = (start + order)[:, None]
        tokens = tl.load(x[None, :] + column.to(tl.int64) * x_stride, live[None, :] & (column < inputs), 0.0)
        factor = None
        if x_scale is not None and FORM.x_block != 0:
            factor = tl.load(x_scale + tl.cast(start // FORM.x_block, tl.int64) * x_scale_stride, live, 0.0)[None, :]
        updated: tl.tuple = ()
        for i in tl.static_range(MATRICES * PIECES):
            weight, least = matrices[i // PIECES], first + i % PIECES * ROWS
            output = wrapped(least, ROWS, outputs)
            if ACCUMULATE is not None:
                total = ACCUMULATE(sums[i], tokens, factor, weight, expert, output, least, start, inputs, LAYOUT, TILE)
            else:
                weights = LOAD(weight, expert, output, None, start, inputs, LAYOUT, BLOCK_K)
                if weight.scale is not None:
                    weights = weights.to(tl.float16 if LAYOUT.fits_fp16 and tokens.dtype == tl.float16 else tl.bfloat16)
                total = add_product(sums[i], weights, tokens, factor, TILE)
            updated += (total,)
        sums = updated
    if TILE.run == 2:
        keep_order()  # or ptxas 12.9 reads a sum before the last wait, and serialises every wgmma
    if PIECES == 2:
        sums = (_stacked(sums[0], sums[1]),)
    if FORM.x_block == 0:
        factor = tl.load(x_scale, live, 0.0)[None, :]
        sums = [each * factor for each in sums]
    return sums


@triton.jit
def wrapped(first: tl.tensor, COUNT: tl.constexpr, outputs: tl.tensor) -> tl.tensor:
    """A run of outputs, which starts again at 0 past the last. That is cheaper than a mask."""
    return (first + tl.arange(0, COUNT)) % outputs


@triton.jit
def _stacked(upper: tl.tensor, lower: tl.tensor) -> tl.tensor:
    return tl.join(upper, lower).permute(2, 0, 1).reshape(2 * upper.shape[0], upper.shape[1])
