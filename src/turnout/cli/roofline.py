"""The least time in which a device could run a layer: its bytes at full bandwidth, or its FLOPs at full rate."""

from functools import partial
from typing import NamedTuple

import torch

from ..device import gpu_of
from ..formats import FORMATS
from ..formats.fp8_block import FP8
from ..weights import Experts, projections
from .timing import time_calls


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops: float
    fp8_flops: float


class Floor(NamedTuple):
    seconds: float
    bound: str  # "memory" or "compute"


_KNOWN = {"NVIDIA H100 80GB HBM3": Ceilings(3.15e12, 800e12, 1500e12)}


def ceilings_of(device: torch.device) -> Ceilings:
    gpu = gpu_of(device)
    if gpu is not None and gpu.name in _KNOWN:
        return _KNOWN[gpu.name]
    floats, side = (2**26, 512) if gpu is None else (2**28, 8192)
    memory, matrix = torch.ones(floats, device=device), torch.randn(side, side, device=device)
    bandwidth = memory.nbytes / min(time_calls(memory.sum, device))

    def rate(dtype: torch.dtype) -> float:
        a, one = matrix.to(dtype), torch.ones((), device=device)
        product = partial(torch.mm, a, a.mT)
        if dtype == FP8:
            product = partial(torch._scaled_mm, a, a.mT, one, one, out_dtype=torch.bfloat16)
        return 2 * side**3 / min(time_calls(product, device))

    flops = max(rate(torch.bfloat16), rate(torch.float32))  # many CPUs are faster in fp32
    return Ceilings(bandwidth, flops, rate(FP8) if gpu is not None and gpu.capability >= 89 else flops)


def floor_of(
    experts: Experts, expert_ids: torch.Tensor, row_bytes: int, ceilings: Ceilings, precision: str = "fast"
) -> Floor:
    """Each chosen expert is read once, and `row_bytes` move for each token."""
    first = experts.placement.offset if experts.placement else 0
    here = expert_ids[(expert_ids >= first) & (expert_ids < first + experts.num_experts)]
    shares = [(experts, len(here.unique()), len(here))]
    if experts.shared is not None:
        shares.append((experts.shared, 1, len(expert_ids)))
    moved = len(expert_ids) * row_bytes + sum(chosen * _bytes_each(kind) for kind, chosen, _ in shares)
    memory = moved / ceilings.bytes_per_second
    compute = sum(routes * _seconds_per_route(kind, ceilings, precision) for kind, _, routes in shares)
    return Floor(memory, "memory") if memory >= compute else Floor(compute, "compute")


def _bytes_each(experts: Experts) -> int:
    return sum(tensor[0].nbytes for weight in projections(experts) for tensor in weight.tensors().values())


def _seconds_per_route(experts: Experts, ceilings: Ceilings, precision: str) -> float:
    """FP8 weights count at FP8's rate at every precision."""
    flops = sum(2 * weight.shape[1] * weight.shape[2] for weight in projections(experts))
    in_fp8 = not {"fast", precision}.isdisjoint(FORMATS[experts.down.format].FP8_PRECISIONS)
    return flops / (ceilings.fp8_flops if in_fp8 else ceilings.flops)
