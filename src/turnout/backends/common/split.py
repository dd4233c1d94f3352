"""fp32 values as the sum of two 16-bit terms."""

import torch
import triton
import triton.language as tl

from .launch import launch

_BLOCK = 1024


@triton.jit(do_not_specialize=["size"])
def split_values(exact: tl.tensor, rounded: tl.tensor, rest: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(exact + at, at < size, 0.0)
    first = values.to(rounded.dtype.element_ty)
    tl.store(rounded + at, first, at < size)
    tl.store(rest + at, values - first.to(tl.float32), at < size)


def split(exact: torch.Tensor, rounded: torch.Tensor, rest: torch.Tensor) -> None:
    launch(split_values, -(-exact.numel() // _BLOCK), exact, rounded, rest, exact.numel(), _BLOCK, num_warps=4)
