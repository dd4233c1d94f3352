"""What the kernels need to know about a GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch

from .errors import is_switched_on


class Gpu(NamedTuple):
    """A value rather than a handle, so that kernels can be chosen and compiled for a GPU that is not present."""

    name: str
    capability: int  # 90 for SM90
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    pdl: bool = True  # whether a kernel may start before the one ahead of it ends, where the GPU can do that


def gpu_of(device: torch.device) -> Gpu | None:
    return _describe(device.index) if device.type == "cuda" else None


@cache
def _describe(index: int) -> Gpu:
    found: Any = torch.cuda.get_device_properties(index)
    capability = 10 * found.major + found.minor
    pdl = is_switched_on("TURNOUT_PDL", "1")
    return Gpu(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin, pdl)
