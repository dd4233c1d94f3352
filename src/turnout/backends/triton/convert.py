"""Conversions for which a format has a kernel. Each returns False, and does nothing, for any other."""

import torch

from ...weights import Weight
from .formats import FORMATS


def dequantize(weight: Weight, out: torch.Tensor) -> bool:
    return _run("dequantize", weight, out)


def quantize_into(weight: Weight, values: torch.Tensor) -> bool:
    return _run("quantize_into", weight, values)


def _run(name: str, weight: Weight, values: torch.Tensor) -> bool:
    kernel = getattr(FORMATS.get(weight.format), name, None)
    if kernel is None or values.dtype == torch.float64:
        return False
    kernel(weight, values)
    return True
