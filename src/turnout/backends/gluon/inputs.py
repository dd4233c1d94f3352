"""Input rows in the form that the GEMMs copy 16 bytes at a time."""

import torch
import triton
import triton.language as tl

from ...weights import Weight
from ..common.fp8 import as_bytes
from ..common.launch import launch
from ..triton.formats.decode import decode_fp8

_COLUMNS = 1024
_REACH = 2**35  # bytes: the tiled kernel's offsets count 16-byte units in an int32


@triton.jit(do_not_specialize=["scale_row_stride", "scale_block_stride"])
def copy_rows(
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
    values = tl.load(x + row * strides[0] + column * strides[1], column < size, 0)
    if scale is not None:
        at = row * scale_row_stride + column // 128 * scale_block_stride
        values = decode_fp8(values, tl.float16).to(tl.float32) * tl.load(scale + at, column < size, 0.0)
    tl.store(out + row * size + column, values, column < size)


def is_aligned(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(stride > 0 and stride % 16 == 0 for stride in outer)


def is_input_major(weight: Weight) -> bool:
    """wgmma can transpose only 16-bit values."""
    return not weight.is_quantized and is_aligned(weight.data.mT)


def needs_copy(x: torch.Tensor, dtype: torch.dtype) -> bool:
    return dtype != x.dtype or not is_aligned(x) or x.shape[0] * x.stride(0) * x.itemsize > _REACH


def readable(
    x: torch.Tensor, x_scale: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`x` in `dtype`, which is its own unless it is FP8, and what is left of `x_scale`; copied only if need be."""
    if not needs_copy(x, dtype):
        return x, x_scale
    return (_copy(x, None, dtype), x_scale) if dtype == x.dtype else (_copy(x, x_scale, dtype), None)


def contiguous(matrix: torch.Tensor) -> torch.Tensor:
    """PyTorch's own would not be replayed."""
    return matrix if matrix.is_contiguous() else _copy(matrix, None, matrix.dtype)


def _copy(x: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    out, (rows, size) = x.new_empty(x.shape, dtype=dtype), x.shape
    strides = (0, 0) if scale is None else scale.stride()
    launch(
        copy_rows, rows * -(-size // _COLUMNS), as_bytes(x), x.stride(), scale, *strides, as_bytes(out), size, _COLUMNS
    )
    return out
