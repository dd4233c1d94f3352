"""NVFP4 as checkpoints store it."""

from dataclasses import replace

import triton
import triton.language as tl

from ....weights import Weight
from ...common.fp8 import widen_e4m3
from . import dense, four_bit, matrix
from .decode import decode_e2m1
from .matrix import Matrix, WeightLayout, in_order, load_groups, load_rows

decline, numerics = four_bit.decline, dense.numerics
tile_kind, input_order, accumulate = four_bit.tile_kind, in_order, None


def layout_of(weight: Weight) -> WeightLayout:
    return replace(matrix.layout_of(weight), fits_fp16=True)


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
    group = start // 16 + tl.arange(0, WIDTH // 16)
    codes = load_rows(weight, expert, output, start // 2, inputs // 2, WIDTH // 2)
    scales = load_groups(weight.scale, weight.scale_strides, expert, weight.first + output, group, 16 * group < inputs)
    factors = (widen_e4m3(scales).to(tl.int32, bitcast=True) >> 16 & 0xFFFF) * 0x10001
    return decode_e2m1(codes.reshape(ROWS, WIDTH // 16, 8), factors[:, :, None]).reshape(ROWS, WIDTH)
