"""A projection's weights as both paths hand them to their kernels."""

from typing import Any, NamedTuple

from ...weights import Rows


class Matrix(NamedTuple):
    """The rows first, first + step, ... of every expert, with their scales and biases where there are any."""

    data: Any
    strides: Any
    scale: Any
    scale_strides: Any
    bias: Any
    bias_strides: Any
    first: Any
    step: Any


def matrix_of(rows: Rows) -> Matrix:
    weight, first, step = rows
    data, scale, bias = weight.data, weight.scale, weight.bias
    scale_strides = None if scale is None else scale.stride()[:3]
    return Matrix(
        data, data.stride()[:2], scale, scale_strides, bias, None if bias is None else bias.stride(), first, step
    )
