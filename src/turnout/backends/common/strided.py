"""Small tensors with any strides."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Strided(NamedTuple):
    """A matrix as a kernel takes it. A vector is one row, repeated."""

    data: torch.Tensor
    row_stride: int
    column_stride: int


def strided(tensor: torch.Tensor) -> Strided:
    strides = tensor.stride()
    return Strided(tensor, *strides) if len(strides) == 2 else Strided(tensor, 0, *strides)


@triton.jit
def address(matrix: Strided, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix.data + row.to(tl.int64) * matrix.row_stride + column.to(tl.int64) * matrix.column_stride
