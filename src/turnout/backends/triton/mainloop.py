"""The sum over inputs for one tile, [outputs, tokens].

Weights are the left operand. Tokens then take the tensor cores' narrow side, and decoded weights stay in registers.
"""

import triton
import triton.language as tl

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
    output: tl.tensor,
    inputs: tl.tensor,
    INPUT_ORDER: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    LOAD: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """One sum for each of `matrices`. `x` and `x_scale` point at the tokens' rows, which `live` masks."""
    MATRICES: tl.constexpr = FORM.matrices
    STAGES: tl.constexpr = TILE.num_stages
    LAYOUT: tl.constexpr = FORM.layout
    BLOCK_K: tl.constexpr = TILE.block_k
    sums: tl.tuple = ()
    for _ in tl.static_range(MATRICES):
        sums += (tl.full([output.shape[0], TILE.block_m], 0.0, tl.float32),)
    order = INPUT_ORDER(TILE)

    tl.assume(inputs > 0)  # a path around the loop makes ptxas serialise wgmma
    for start in tl.range(0, inputs, BLOCK_K, num_stages=STAGES):  # stated here, it holds for the scales too
        column = (start + order)[:, None]
        tokens = tl.load(x[None, :] + column.to(tl.int64) * x_stride, live[None, :] & (column < inputs), 0.0)
        factor = None
        if x_scale is not None:
            factor = tl.load(x_scale + tl.cast(start // FORM.x_block, tl.int64) * x_scale_stride, live, 0.0)[None, :]
        updated: tl.tuple = ()
        for i in tl.static_range(MATRICES):
            if ACCUMULATE is not None:
                total = ACCUMULATE(sums[i], tokens, factor, matrices[i], expert, output, start, inputs, LAYOUT, TILE)
            else:
                weights = LOAD(matrices[i], expert, output, None, start, inputs, LAYOUT, BLOCK_K)
                if matrices[i].scale is not None:
                    weights = weights.to(tl.float16 if LAYOUT.fits_fp16 and tokens.dtype == tl.float16 else tl.bfloat16)
                total = add_product(sums[i], weights, tokens, factor)
            updated += (total,)
        sums = updated
    return sums
