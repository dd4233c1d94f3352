"""What the kernels need to know about a GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    """A value rather than a handle, so that kernels can be chosen and compiled for a GPU that is not present."""

    name: str
    capability: int  # 90 for SM90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for


def gpu_of(device: torch.device) -> Gpu | None:
    return _describe(device.index) if device.type == "cuda" else None


@cache
def _describe(index: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(index)
    capability = 10 * found.major + found.minor
    return Gpu(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin)
