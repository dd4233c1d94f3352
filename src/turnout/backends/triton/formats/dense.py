"""Plain floating-point weights."""

import torch
import triton
import triton.language as tl

from ....weights import Weight
from ... import Layer, Matmul, Numerics
from ...common.numerics import guards_fp16, outputs_dtype, wide_dtype
from . import matrix
from .matrix import Matrix, in_order, load_rows

layout_of, input_order, accumulate = matrix.layout_of, in_order, None


def decline(weight: Weight, x: torch.dtype) -> str | None:
    return None


def numerics(work: Layer | Matmul) -> Numerics:
    dtype = wide_dtype(work)
    return Numerics(work.x.dtype, dtype, outputs_dtype(work, dtype), "block" if guards_fp16(work) else None)


def tile_kind(weight: Weight, x: torch.dtype, scaled: bool, native_fp8: bool) -> str:
    if torch.float32 in (weight.data.dtype, x):
        return "fp32"
    return "scaled 16-bit" if scaled else "unaligned 16-bit" if weight.shape[2] % 16 else "16-bit"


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
    return load_rows(weight, expert, output, start, inputs, WIDTH)
