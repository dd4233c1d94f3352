"""FP8 weights, with a scale for each 128 x 128 block or for whole rows."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats.fp8_block import BLOCK
from ....weights import Weight
from ..fragments import alternate, split_words
from ..operands import Codec, FlatMatrix
from . import dense, e4m3

BLOCKS = f"{BLOCK}, or of whole rows"


def codec(weight: Weight, dtype: torch.dtype) -> Codec | None:
    assert weight.block is not None
    in_blocks = weight.block == BLOCK
    if not in_blocks and weight.block[1] < weight.shape[2]:
        return None
    return Codec(k_width=16, takes_fp8=True, bf16_intermediate=True, block_scaled=in_blocks, row_factors=not in_blocks)


@gluon.jit
def load_item(
    matrix: FlatMatrix,
    expert: gl.tensor,
    output: gl.tensor,
    block: gl.tensor,
    live: gl.tensor,
    INPUTS: gl.constexpr,
    CODEC: gl.constexpr,
) -> gl.tuple:
    loaded = dense.load_item(matrix, expert, output, block, live, INPUTS, CODEC)
    if CODEC.block_scaled:
        at = (matrix.first + output * matrix.step) // 128 * matrix.scale_row_stride + block * matrix.scale_block_stride
        loaded += (gl.load(matrix.scale + expert.to(gl.int64) * matrix.scale_expert_stride + at, live, 0.0),)
    return loaded


@gluon.jit
def decode(
    words: gl.tensor, scales: gl.tuple, INDEX: gl.constexpr, DTYPE: gl.constexpr, CODEC: gl.constexpr
) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(e4m3.widen_word(DTYPE), "=r,=r,r", [words], (gl.int32, gl.int32), True, 1)
    return split_words(alternate(low, high)).to(DTYPE, bitcast=True)


@gluon.jit
def row_factor(
    matrix: FlatMatrix, expert: gl.tensor, output: gl.tensor, inputs: gl.tensor, CODEC: gl.constexpr
) -> gl.tensor:
    at = (matrix.first + output * matrix.step) // matrix.block_rows * matrix.scale_row_stride
    return gl.load(matrix.scale + expert.to(gl.int64) * matrix.scale_expert_stride + at)
