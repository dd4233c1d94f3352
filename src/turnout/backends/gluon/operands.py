"""A projection's weights as both paths hand them to their kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...weights import Rows
from ..common.fp8 import as_bytes


@dataclass(frozen=True)
class Codec:
    """What a format's device functions are compiled for."""

    k_width: int  # neighbouring inputs that a lane holds of an operand of mma
    takes_fp8: bool = False  # FP8 rows are read as they are
    bf16_intermediate: bool = False  # whatever x is: models in this format are made in bf16, and can overflow fp16
    block_scaled: bool = False  # the product of each 128 inputs is to be multiplied by a scale
    row_factors: bool = False  # each output's finished sum is to be multiplied by a factor
    gain: float = 1.0  # multiplies those factors
    lines: int = 0  # of a strip's scales, for each 128 inputs
    groups: int = 0  # the lines that do not hold zero points
    fp16_scales: bool = False
    split_scales: bool = False  # weights take only their scale's power of two, and 128 inputs' product its mantissa
    rounds: bool = False  # weights are rounded to bf16
    read_once: bool = True  # so weights are marked to leave the caches first


class FlatMatrix(NamedTuple):
    """The rows first, first + step, ... of every expert, with their scales and biases where there are any.

    It is flat because Triton 3.6 can lose a stride of 1 that lies in a nested tuple.
    """

    data: Any
    expert_stride: Any
    row_stride: Any  # of strips, for packed weights
    scale: Any
    scale_expert_stride: Any
    scale_row_stride: Any
    scale_block_stride: Any
    global_scale: Any
    global_expert_stride: Any
    global_row_stride: Any
    bias: Any
    bias_expert_stride: Any
    bias_row_stride: Any
    block_rows: Any  # a constexpr: the rows that share a scale
    first: Any
    step: Any


def flat_matrix(rows: Rows) -> FlatMatrix:
    weight, fields = rows.weight, []
    for tensor, axes in (weight.data, 2), (weight.scale, 3), (weight.global_scale, 2), (weight.bias, 2):
        fields += (None,) * (1 + axes) if tensor is None else (as_bytes(tensor), *tensor.stride()[:axes])
    return FlatMatrix._make((*fields, gl.constexpr(weight.block[0] if weight.block else 1), rows.first, rows.step))


@gluon.jit
def as_factor(loaded: gl.tensor, CODEC: gl.constexpr) -> gl.tensor:
    """Finishes what a format's `row_factor` loaded: fp32, or an exponent's byte, where 254 is NaN."""
    if loaded.dtype.is_int():
        loaded = gl.where(loaded == 254, 0x7FFFFFFF, loaded.to(gl.int32) << 23).to(gl.float32, bitcast=True)
    return loaded * CODEC.gain


@gluon.jit
def load_bias(matrix: FlatMatrix, expert: gl.tensor, output: gl.tensor, mask: gl.tensor) -> gl.tensor:
    at = (
        expert.to(gl.int64) * matrix.bias_expert_stride + (matrix.first + output * matrix.step) * matrix.bias_row_stride
    )
    return gl.load(matrix.bias + at, mask, 0.0)


@gluon.jit
def load_row_terms(
    matrix: FlatMatrix,
    expert: gl.tensor,
    output: gl.tensor,
    INPUTS: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    CODEC: gl.constexpr,
) -> gl.tuple:
    """Each output's factor and its bias. Nothing is computed from them, so they can be asked for early."""
    row_factor, bias = 1.0, 0.0
    if CODEC.row_factors:
        row_factor = ROW_FACTOR(matrix, expert, output, INPUTS, CODEC)
    if matrix.bias is not None:
        bias = load_bias(matrix, expert, output, True)
    return row_factor, bias
