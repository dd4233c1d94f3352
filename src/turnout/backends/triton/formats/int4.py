"""INT4 as checkpoints store it. A step lies within one group, so exact codes multiply, and the product is scaled."""

import torch
import triton
import triton.language as tl

from ....weights import Weight
from . import dense, four_bit, matrix
from .matrix import Matrix, add_product, in_order, load_groups, load_rows

layout_of, decline, numerics, input_order = matrix.layout_of, four_bit.decline, dense.numerics, in_order


def tile_kind(weight: Weight, x: torch.dtype, scaled: bool, native_fp8: bool) -> str:
    return "twice scaled 4-bit" if scaled else "scaled 4-bit"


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
    codes, scales = _load_runs(weight, expert, output, start, inputs, LAYOUT, TILE.block_k, TILE.block_k)
    return add_scaled_product(total, codes.reshape(output.shape[0], TILE.block_k), scales, tokens, factor, TILE)


@triton.jit
def add_scaled_product(
    total: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor | None,
    TILE: tl.constexpr,
) -> tl.tensor:
    codes = codes.to(tl.float16 if tokens.dtype == tl.float16 else tl.bfloat16)
    return add_product(total, codes, tokens, scales if factor is None else scales * factor, TILE)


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
    codes, scales = _load_runs(weight, expert, output, start, inputs, LAYOUT, WIDTH, 32)
    return (codes * scales[:, :, None]).reshape(output.shape[0], WIDTH)


@triton.jit
def _load_runs(
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The codes less their zero points, [rows, runs, RUN], and each run's scale. Both are fp32."""
    row, column = weight.first + output, start + RUN * tl.arange(0, WIDTH // RUN)
    group, present = column // LAYOUT.block_inputs, column < inputs
    pairs = load_rows(weight, expert, output, start // 2, inputs // 32 * 16, WIDTH // 2)
    codes = tl.join(pairs & 15, pairs >> 4).reshape(output.shape[0], WIDTH // RUN, RUN).to(tl.float32)
    if weight.zero_point is None:
        codes -= 8
    else:
        zeros = load_groups(weight.zero_point, weight.zero_strides, expert, row, group, present)
        codes -= (zeros & 15).to(tl.float32)[:, :, None]
    return codes, load_groups(weight.scale, weight.scale_strides, expert, row, group, present).to(tl.float32)
