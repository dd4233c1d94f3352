"""The parts of `Numerics` that all Gluon kernels decide alike."""

import torch

from .. import Layer, Matmul, Numerics
from ..common.numerics import guards_fp16, outputs_dtype, weights_of, wide_dtype
from .formats import codec_of


def unscaled_intermediate(work: Layer | Matmul) -> torch.dtype:
    dtype = wide_dtype(work)
    return torch.bfloat16 if codec_of(weights_of(work)[-1], dtype).bf16_intermediate else dtype


def in_sixteen_bits(work: Layer | Matmul) -> Numerics:
    """For kernels that multiply both x and the intermediate in 16 bits."""
    dtype = wide_dtype(work)
    if guards_fp16(work):
        return Numerics(dtype, dtype, outputs_dtype(work, dtype), "row")
    return Numerics(dtype, unscaled_intermediate(work), outputs_dtype(work, dtype))
