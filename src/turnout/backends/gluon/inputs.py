"""Input rows in the form that the GEMMs copy 16 bytes at a time."""

import torch
import triton
import triton.language as tl

from ...formats.fp8_block import FP8
from ...weights import Weight
from ..common.launch import launch

_COLUMNS = 1024
_REACH = 2**35  # bytes: the tiled kernel's offsets count 16-byte units in an int32


@triton.jit(do_not_specialize=["scale_row_stride", "scale_block_stride"])
def hopper_copy_rows(
    x: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    per_row = tl.cdiv(size, COLUMNS)
    row = (tl.program_id(0) // per_row).to(tl.int64)
    column = (tl.program_id(0) % per_row * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    values = tl.load(x + row * strides[0] + column * strides[1], column < size, 0.0)
    if scale is not None:
        at = row * scale_row_stride + column // 128 * scale_block_stride
        values = values.to(tl.float32) * tl.load(scale + at, column < size, 0.0)
    tl.store(out + row * size + column, values, column < size)


def is_aligned(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(stride > 0 and stride % 16 == 0 for stride in outer)


def is_input_major(weight: Weight) -> bool:
    """wgmma can transpose only 16-bit values."""
    return weight.format == "dense" and is_aligned(weight.data.mT)


def wanted_dtype(x: torch.Tensor, weight: Weight) -> torch.dtype:
    """Only FP8 weights multiply FP8 rows as they are."""
    if x.dtype != FP8 or weight.format == "fp8_block":
        return x.dtype
    return weight.data.dtype if weight.format == "dense" else torch.bfloat16


def needs_copy(x: torch.Tensor, weight: Weight) -> bool:
    return wanted_dtype(x, weight) != x.dtype or not is_aligned(x) or x.shape[0] * x.stride(0) * x.itemsize > _REACH


def readable(x: torch.Tensor, x_scale: torch.Tensor | None, weight: Weight) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`x` and `x_scale`, copied only if they must be."""
    if not needs_copy(x, weight):
        return x, x_scale
    dtype = wanted_dtype(x, weight)
    return (_copy(x, None, dtype), x_scale) if dtype == x.dtype else (_copy(x, x_scale, dtype), None)


def contiguous(matrix: torch.Tensor) -> torch.Tensor:
    """PyTorch's own would not be replayed."""
    return matrix if matrix.is_contiguous() else _copy(matrix, None, matrix.dtype)


def _copy(x: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    out, (rows, size) = x.new_empty(x.shape, dtype=dtype), x.shape
    strides = (0, 0) if scale is None else scale.stride()
    launch(hopper_copy_rows, rows * -(-size // _COLUMNS), x, x.stride(), scale, *strides, out, size, _COLUMNS)
    return out
