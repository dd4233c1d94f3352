"""The parts of `Numerics` that all GPU backends decide alike."""

import torch

from ...formats.fp8_block import FP8
from ...weights import Weight, gate_and_up
from .. import Layer, Matmul


def weights_of(work: Layer | Matmul) -> tuple[Weight, ...]:
    """One for each GEMM. They have one format and dtype, but their blocks may differ."""
    return (work.weight,) if isinstance(work, Matmul) else (gate_and_up(work.experts)[1].weight, work.experts.down)


def wide_dtype(work: Layer | Matmul) -> torch.dtype:
    """That of x, unless x is FP8."""
    if work.x.dtype != FP8:
        return work.x.dtype
    weight = weights_of(work)[0]
    return torch.bfloat16 if weight.is_quantized else weight.data.dtype


def guards_fp16(work: Layer | Matmul) -> bool:
    """Whether an fp16 intermediate must be scaled, so that it cannot overflow."""
    return work.precision == "high" and wide_dtype(work) == torch.float16


def outputs_dtype(work: Layer | Matmul, usual: torch.dtype) -> torch.dtype:
    """They never overflow fp16 on their way to a wider result."""
    if isinstance(work, Layer) and work.experts.rounding == "deepseek_v4":
        return torch.bfloat16
    if work.precision == "high":
        return torch.float32
    return work.out.dtype if usual == torch.float16 else usual
