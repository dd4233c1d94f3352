"""bf16 and fp16 weights."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....weights import Weight
from ..fragments import GRANULE, STRIP, along, load_granules, per_item, split_words, words_layout
from ..operands import Codec, FlatMatrix

BLOCKS, row_factor = "none", None


def codec(weight: Weight, dtype: torch.dtype) -> Codec | None:
    return Codec(k_width=8)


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
    WORDS: gl.constexpr = words_layout(gl.num_warps())
    APART: gl.constexpr = GRANULE * matrix.data.dtype.element_ty.primitive_bitwidth // 32
    row = matrix.first + (per_item(output, WORDS) + along(STRIP, 1, WORDS)) * matrix.step
    start = (
        per_item(matrix.data + expert.to(gl.int64) * matrix.expert_stride, WORDS) + row.to(gl.int64) * matrix.row_stride
    )
    words = start.to(gl.pointer_type(gl.int32)) + along(APART, 2, WORDS)
    return load_granules(words + per_item(block, WORDS) * (2 * APART), APART, block, live, INPUTS, CODEC)


@gluon.jit
def decode(
    words: gl.tensor, scales: gl.tuple, INDEX: gl.constexpr, DTYPE: gl.constexpr, CODEC: gl.constexpr
) -> gl.tensor:
    return split_words(words).to(DTYPE, bitcast=True)
