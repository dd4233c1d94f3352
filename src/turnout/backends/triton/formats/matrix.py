"""A weight as the kernels take it, and what every format's loop does with one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats.fp8_block import FP8
from ....strides import last_offset
from ....weights import MAX_SIDE, Rows, Weight
from ...common.fp8 import as_bytes
from ...common.ordering import keep_order
from .decode import decode_fp8


class Matrix(NamedTuple):
    """A weight's rows from `first` on. A tensor that is None has no strides."""

    data: Any
    strides: tuple[int, ...]
    scale: Any
    scale_strides: tuple[int, ...]
    zero_point: Any
    zero_strides: tuple[int, ...]
    global_scale: Any
    global_strides: tuple[int, ...]
    bias: Any
    bias_strides: tuple[int, ...]
    first: int
    whole_words: Any  # a constexpr: the scales are bytes that end on a word's edge, so words can be loaded


@dataclass(frozen=True)
class WeightLayout:
    """What the loop over a weight is compiled for. The last three are a format's own to use."""

    block_outputs: int
    block_inputs: int
    input_major: bool
    fits_fp16: bool = False  # the values that `load` gives may be rounded to fp16 for fp16 tokens, and not to bf16
    groups: int = 0
    lines: int = 0
    regular: bool = False


def layout_of(weight: Weight) -> WeightLayout:
    """A block that takes in all inputs is as good as any wider one, and a power of two suits every step."""
    outputs, inputs = weight.block or (0, 0)
    return WeightLayout(outputs, MAX_SIDE if inputs >= weight.shape[2] else inputs, weight.data.stride(-1) != 1)


def matrix_of(rows: Rows, native_fp8: bool) -> Matrix:
    weight, scale = rows.weight, rows.weight.scale
    fields: list[Any] = []
    for tensor in weight.data, scale, weight.zero_point, weight.global_scale, weight.bias:
        fields += (
            (None, ()) if tensor is None else (readable(tensor, native_fp8 and tensor is not scale), tensor.stride())
        )
    whole_words = scale is not None and scale.itemsize == 1 and _end_of(scale) % 4 == 0
    return Matrix._make((*fields, rows.first, tl.constexpr(whole_words)))


def has_row_scales(weight: Weight) -> bool:
    return (
        weight.data.dtype == FP8
        and weight.block is not None
        and weight.block[0] == 1
        and weight.block[1] >= weight.shape[2]
    )


def with_scales_last(matrix: Matrix) -> Matrix:
    """A scale for each whole row can multiply the finished sum, as a global scale does."""
    return matrix._replace(
        scale=None, scale_strides=(), global_scale=matrix.scale, global_strides=matrix.scale_strides[:2]
    )


def _end_of(scale: torch.Tensor) -> int:
    return scale.data_ptr() + last_offset(scale.shape, scale.stride()) + 1


def readable(tensor: torch.Tensor, native_fp8: bool) -> torch.Tensor:
    return tensor if native_fp8 else as_bytes(tensor)


@triton.jit
def in_order(TILE: tl.constexpr) -> tl.tensor:
    """The order in which a step's inputs are summed, unless the format has a better one."""
    return tl.arange(0, TILE.block_k)


@triton.jit
def add_product(
    total: tl.tensor, weights: tl.tensor, tokens: tl.tensor, factor: tl.tensor | None, TILE: tl.constexpr
) -> tl.tensor:
    if factor is None:
        total = dot(weights, tokens, total, TILE)
    elif TILE.is_wide and TILE.block_n > TILE.piece:
        keep_order()  # registers hold one piece's product. LLVM is held by the sum, which is impure
        terms = [dot(weights, tokens, None, TILE), factor, total]
        total = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, tl.float32, False, 1)
    else:
        total += dot(weights, tokens, None, TILE) * factor
    return total


@triton.jit
def dot(weights: tl.tensor, tokens: tl.tensor, total: tl.tensor | None, TILE: tl.constexpr) -> tl.tensor:
    """Brings the operands to one type without rounding either. FP8 that is to be decoded comes as uint8.

    fp32 tokens meet 16-bit weights only in place of fp16 ones that might overflow, and TF32 has fp16's precision.
    """
    if tokens.dtype == tl.uint8:
        tokens = decode_fp8(tokens, tl.float16 if weights.dtype == tl.uint8 else weights.dtype)
    if weights.dtype == tl.uint8:
        weights = decode_fp8(weights, tokens.dtype)
    if TILE.decode_once:
        # Triton would decode in every warp that multiplies, but moves no change of layout past an impure instruction.
        # With tcgen05 it refuses such a one. There any keeps it from folding a reshape into shared memory, and failing.
        weights = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, TILE.tcgen05, 2)
    if weights.dtype == tl.bfloat16 and tokens.dtype == tl.float16:
        rounded = tokens.to(tl.bfloat16)
        total = _dot(weights, (tokens.to(tl.float32) - rounded.to(tl.float32)).to(tl.bfloat16), total, TILE)
        total = _dot(weights, rounded, total, TILE)
    elif weights.dtype != tl.float32 and tokens.dtype == tl.float32:
        total = tl.dot(weights.to(tl.float32), tokens, total, input_precision="tf32")
    else:
        total = _dot(weights, tokens, total, TILE)
    return total


@triton.jit
def _dot(weights: tl.tensor, tokens: tl.tensor, total: tl.tensor | None, TILE: tl.constexpr) -> tl.tensor:
    if TILE.tokens_first:
        total = tl.dot(tokens.T, weights.T, None if total is None else total.T).T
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
def load_groups(
    values: tl.tensor, strides: tl.tuple, expert: tl.tensor, row: tl.tensor, group: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """[rows, groups] of a tensor [E, out, groups], with 0 where a group is not `present`."""
    at = expert * strides[0] + row.to(tl.int64)[:, None] * strides[1] + group.to(tl.int64)[None, :] * strides[2]
    return tl.load(values + at, present[None, :], 0)


@triton.jit
def global_scales(matrix: Matrix, expert: tl.tensor, output: tl.tensor) -> tl.tensor:
    row = (matrix.first + output).to(tl.int64)
    return tl.load(matrix.global_scale + expert * matrix.global_strides[0] + row * matrix.global_strides[1])[:, None]
