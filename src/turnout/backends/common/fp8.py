"""FP8 on any GPU. Before SM89, Triton refuses the very type, so it goes into kernels as bytes."""

import torch
import triton
import triton.language as tl

from ...formats.fp8_block import FP8


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


@triton.jit
def widen_e4m3(codes: tl.tensor) -> tl.tensor:
    """To fp32, from bytes in any layout."""
    bits = codes.to(tl.int32)
    values = ((bits & 127) << 20 | (bits & 128) << 24).to(tl.float32, bitcast=True) * 2.0**120
    return tl.where(bits & 127 == 127, float("nan"), values)
