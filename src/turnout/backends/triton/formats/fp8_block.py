"""FP8 weights. A step lies within one block of inputs, and its product is scaled."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from ....formats.fp8_block import FP8
from ....weights import MAX_SIDE, Weight
from ... import Layer, Matmul, Numerics
from ...common.numerics import outputs_dtype, weights_of, wide_dtype
from . import four_bit, matrix
from .decode import decode_fp8
from .matrix import Matrix, WeightLayout, add_product, has_row_scales, in_order, load_groups, load_rows

input_order = in_order
_INTERPRETED_CAPABILITY = 89


def decline(weight: Weight, x: torch.dtype) -> str | None:
    if not divides_blocks(weight, 16):
        return f"it needs FP8 blocks of a multiple of 16 inputs, and these have {weight.block and weight.block[1]}"
    return four_bit.decline(weight, x)


def divides_blocks(weight: Weight, step: int) -> bool:
    return matrix.layout_of(weight).block_inputs % step == 0


def numerics(work: Layer | Matmul) -> Numerics:
    """The tensor cores' sums of FP8 are too coarse for "high"."""
    has_fp8 = (work.gpu.capability if work.gpu else _INTERPRETED_CAPABILITY) >= 89
    is_native = has_fp8 and work.precision != "high" and all(divides_blocks(each, 32) for each in weights_of(work))
    x, intermediate = (FP8, FP8) if is_native else (work.x.dtype, torch.float16)
    return Numerics(x, intermediate, outputs_dtype(work, wide_dtype(work)), "block")


def tile_kind(weight: Weight, x: torch.dtype, scaled: bool, native_fp8: bool) -> str:
    return "irregular " * (not layout_of(weight).regular) + ("fp8" if native_fp8 else "decoded fp8")


def layout_of(weight: Weight) -> WeightLayout:
    """A regular weight is whole tiles of plain rows, and each 128 of those have one scale in a step."""
    layout = matrix.layout_of(weight)
    (_, outputs, inputs), (_, row_stride, stride) = weight.shape, weight.data.stride()
    has_one_scale = has_row_scales(weight) or layout.block_outputs % 128 == layout.block_inputs % 128 == 0
    is_plain = outputs % 256 == inputs % 16 == 0 and stride == 1 and row_stride <= MAX_SIDE
    return replace(layout, regular=has_one_scale and is_plain)


@triton.jit
def accumulate(
    total: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor | None,
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    least: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if LAYOUT.regular and TILE.tokens_first:
        codes, row = _load_from_corner(weight, expert, least, output.shape[0], start, inputs, TILE.block_k), least
    else:
        codes, row = load_rows(weight, expert, output, start, inputs, TILE.block_k), output[:, None]
    if weight.scale is not None:
        column, strides = tl.cast(start // LAYOUT.block_inputs, tl.int64), weight.scale_strides
        row = ((weight.first + row) // LAYOUT.block_outputs).to(tl.int64)
        scale = tl.load(weight.scale + expert * strides[0] + row * strides[1] + column * strides[2])
        factor = scale if factor is None else scale * factor
    return add_product(total, codes, tokens, factor, TILE)


@triton.jit
def _load_from_corner(
    weight: Matrix,
    expert: tl.tensor,
    least: tl.tensor,
    ROWS: tl.constexpr,
    start: tl.tensor,
    inputs: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """With offsets of 32 bits, which saves the few registers that the widest tile lacks."""
    corner = weight.data + expert * weight.strides[0] + (weight.first + least).to(tl.int64) * weight.strides[1] + start
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(corner + (tl.arange(0, ROWS)[:, None] * weight.strides[1] + column), start + column < inputs, 0.0)


@triton.jit
def load(
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    least: tl.tensor | None,
    start: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = output.shape[0]
    RUN: tl.constexpr = min(WIDTH, LAYOUT.block_inputs & -LAYOUT.block_inputs)  # inputs that are sure to share a scale
    codes = load_rows(weight, expert, output, start, inputs, WIDTH)
    if codes.dtype == tl.uint8:
        codes = decode_fp8(codes, tl.float16)
    column, strides = start + tl.arange(0, WIDTH // RUN) * RUN, weight.scale_strides
    if RUN == WIDTH and tl.constexpr(LAYOUT.block_outputs) % ROWS == 0:  # the tile lies in one block
        row = tl.cast(least // LAYOUT.block_outputs, tl.int64)
        block = (start // LAYOUT.block_inputs).to(tl.int64)
        scales = tl.load(weight.scale + expert * strides[0] + row * strides[1] + block * strides[2])
    else:
        row, block = output // LAYOUT.block_outputs, column // LAYOUT.block_inputs
        scales = load_groups(weight.scale, strides, expert, row, block, column < inputs)
        scales = scales[:, :, None].broadcast_to(ROWS, WIDTH // RUN, RUN).reshape(ROWS, WIDTH)
    return codes.to(tl.float32) * scales
