"""A projection's weights as both paths hand them to their kernels."""

from typing import Any, NamedTuple

from ...weights import Rows


class Matrix(NamedTuple):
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
    bias: Any
    bias_expert_stride: Any
    bias_row_stride: Any
    first: Any
    step: Any


def matrix_of(rows: Rows) -> Matrix:
    data, scale, bias = rows.weight.data, rows.weight.scale, rows.weight.bias
    scale_strides = (None,) * 3 if scale is None else scale.stride()[:3]
    bias_strides = (None,) * 2 if bias is None else bias.stride()
    return Matrix._make((data, *data.stride()[:2], scale, *scale_strides, bias, *bias_strides, rows.first, rows.step))
