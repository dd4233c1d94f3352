"""INT4 as checkpoints store it."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from ....weights import Weight
from . import dense, four_bit, matrix
from .matrix import Matrix, Storage, in_order, load_groups, load_rows

decline, numerics = four_bit.decline, dense.numerics
tile_kind, input_order, accumulate = four_bit.tile_kind, in_order, None


def storage_of(weight: Weight) -> Storage:
    assert weight.scale is not None
    return replace(matrix.storage_of(weight), fits_fp16=weight.scale.dtype == torch.float16)


@triton.jit
def load(
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    least: tl.tensor | None,
    start: tl.tensor,
    inputs: tl.tensor,
    STORAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = output.shape[0]
    row, column = weight.first + output, start + 32 * tl.arange(0, WIDTH // 32)
    group, present = column // STORAGE.block_inputs, column < inputs
    pairs = load_rows(weight, expert, output, start // 2, inputs // 2, WIDTH // 2)
    codes = tl.join(pairs & 15, pairs >> 4).reshape(ROWS, WIDTH // 32, 32).to(tl.float32)
    if weight.zero_point is None:
        codes -= 8
    else:
        zeros = load_groups(weight.zero_point, weight.zero_strides, expert, row, group, present)
        codes -= (zeros & 15).to(tl.float32)[:, :, None]
    scales = load_groups(weight.scale, weight.scale_strides, expert, row, group, present)
    return (codes * scales.to(tl.float32)[:, :, None]).reshape(ROWS, WIDTH)
