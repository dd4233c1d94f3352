"""The sum over inputs for one tile, [outputs, tokens], in each weight format.

Weights are the left operand. Tokens then take the tensor cores' narrow side, and decoded weights stay in registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .decode import decode_fp8, decode_mxfp4


class Matrix(NamedTuple):
    """A weight's rows from `first` on, as a kernel takes them. A tensor that is None has no strides."""

    data: Any
    strides: tuple[int, ...]
    scale: Any
    scale_strides: tuple[int, ...]
    bias: Any
    bias_strides: tuple[int, ...]
    first: int
    whole_words: Any  # a constexpr: MXFP4's scales end on a word's edge, so no word that holds one reaches past them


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
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """One sum for each of `matrices`. `x` and `x_scale` point at the tokens' rows, which `live` masks."""
    MATRICES: tl.constexpr = FORM.matrices
    STAGES: tl.constexpr = TILE.stages
    sums: tl.tuple = ()
    for _ in tl.static_range(MATRICES):
        sums += (tl.full([output.shape[0], TILE.tokens], 0.0, tl.float32),)
    order = _mxfp4_order(TILE) if FORM.format == "mxfp4" else tl.arange(0, TILE.depth)

    tl.assume(inputs > 0)  # a path around the loop makes ptxas serialise wgmma
    for start in tl.range(0, inputs, TILE.depth, num_stages=STAGES):  # stated here, it holds for the scales too
        column = (start + order)[:, None]
        tokens = tl.load(x[None, :] + column.to(tl.int64) * x_stride, live[None, :] & (column < inputs), 0.0)
        factor = None
        if x_scale is not None:
            factor = tl.load(x_scale + tl.cast(start // FORM.x_block, tl.int64) * x_scale_stride, live, 0.0)[None, :]
        updated: tl.tuple = ()
        for i in tl.static_range(MATRICES):
            if FORM.format == "mxfp4":
                weights = _load_mxfp4(matrices[i], expert, output, start, inputs, TILE)
            else:
                weights = load_rows(matrices[i], expert, output, start, inputs, TILE.depth)
            if FORM.format == "fp8_block":
                scale = _load_block_scale(matrices[i], expert, output, start, FORM)
                updated += (sums[i] + _dot(weights, tokens, None) * (scale if factor is None else scale * factor),)
            elif factor is not None:
                updated += (sums[i] + _dot(weights, tokens, None) * factor,)
            else:
                updated += (_dot(weights, tokens, sums[i]),)
        sums = updated
    return sums


@triton.jit
def _dot(weights: tl.tensor, tokens: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    """Brings the operands to one type without rounding either. FP8 that is to be decoded comes as uint8."""
    if tokens.dtype == tl.uint8:
        tokens = decode_fp8(tokens, tl.float16 if weights.dtype == tl.uint8 else weights.dtype)
    if weights.dtype == tl.uint8:
        weights = decode_fp8(weights, tokens.dtype)
    if weights.dtype == tl.bfloat16 and tokens.dtype == tl.float16:
        rounded = tokens.to(tl.bfloat16)
        total = tl.dot(weights, (tokens.to(tl.float32) - rounded.to(tl.float32)).to(tl.bfloat16), total)
        total = tl.dot(weights, rounded, total)
    else:
        total = tl.dot(weights, tokens, total, input_precision="ieee")
    return total


@triton.jit
def load_rows(
    matrix: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    rows = matrix.data + expert * matrix.strides[0] + (matrix.first + output).to(tl.int64) * matrix.strides[1]
    column = (start + tl.arange(0, WIDTH))[None, :]
    return tl.load(rows[:, None] + column.to(tl.int64) * matrix.strides[2], column < end, 0.0)


@triton.jit
def _load_block_scale(
    matrix: Matrix, expert: tl.tensor, output: tl.tensor, start: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    row = ((matrix.first + output) // FORM.block_outputs).to(tl.int64)
    column = tl.cast(start // FORM.block_inputs, tl.int64)
    strides = matrix.scale_strides
    return tl.load(matrix.scale + expert * strides[0] + row * strides[1] + column * strides[2])[:, None]


@triton.jit
def _mxfp4_order(TILE: tl.constexpr) -> tl.tensor:
    """The order in which a step's inputs are summed.

    Four lanes share a row of a tensor-core operand, taking `TILE.run` inputs in turn. In this order each lane's
    turns add up to one whole group of 32: a single 16-byte load, with a single scale.
    """
    RUN: tl.constexpr = TILE.run
    place = tl.arange(0, TILE.depth)
    turn, lane = place % 128 // (4 * RUN), place // RUN % 4
    order = place // 128 * 128 + lane * 32 + turn * RUN + place % RUN
    return tl.max_contiguous(tl.multiple_of(order, RUN), RUN)


@triton.jit
def _load_mxfp4(
    matrix: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = output.shape[0]
    GROUPS: tl.constexpr = TILE.depth // 32
    codes = load_rows(matrix, expert, output, start // 2, inputs // 32 * 16, TILE.depth // 2)
    scales = load_mxfp4_scales(matrix, expert, output, start, inputs, GROUPS)
    values = decode_mxfp4(codes.reshape(ROWS, GROUPS, 16), scales[:, :, None])
    values = values.reshape(ROWS, GROUPS // 4, 4, 32 // TILE.run, TILE.run)
    return values.permute(0, 1, 3, 2, 4).reshape(ROWS, TILE.depth)


@triton.jit
def load_mxfp4_scales(
    matrix: Matrix, expert: tl.tensor, output: tl.tensor, start: tl.tensor, inputs: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """Only loads of 4 bytes and up are made ahead of time, so each scale comes inside the aligned word that holds it.

    They are loaded for two rows at a time. If they came laid out as the codes are, Triton would decode in that layout
    and pass the result through shared memory. The compile tests watch for this.
    """
    ROWS: tl.constexpr = output.shape[0]
    rows = (matrix.first + output).to(tl.int64).reshape(ROWS // 2, 1, 2)
    group = tl.arange(0, GROUPS)[None, :, None]
    strides = matrix.scale_strides
    addresses = (matrix.scale + expert * strides[0] + rows * strides[1] + group.to(tl.int64) * strides[2]).to(tl.int64)
    present = tl.broadcast_to(start + 32 * group < inputs, addresses.shape).ravel()
    along = tl.cast(start // 128, tl.int64) * strides[2]
    if matrix.whole_words:
        words = tl.load(((addresses & -4).to(tl.pointer_type(tl.int32)) + along).ravel(), present, 0)
        scales = words.reshape(addresses.shape) >> (addresses & 3).to(tl.int32) * 8 & 255
    else:
        scales = tl.load((addresses.to(tl.pointer_type(tl.uint8)) + 4 * along).ravel(), present, 0)
        scales = scales.reshape(addresses.shape).to(tl.int32)
    return scales.permute(0, 2, 1).reshape(ROWS, GROUPS)
