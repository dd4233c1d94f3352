"""Programmatic dependent launch: a kernel starts while the one before it is still running.

A kernel launched with `launch_pdl=True` must call `await_previous` before it touches global memory that an earlier
kernel may still read or write. It must do so on every path, or its own successor could overtake both.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...device import Gpu


def chained(gpu: Gpu | None) -> bool:
    """The value of both `launch_pdl` and the kernel's `PDL`."""
    return gpu is not None and gpu.capability >= 90


@triton.jit
def await_previous(PDL: tl.constexpr) -> None:
    """Returns once the kernel before has finished and its writes are visible."""
    if PDL:
        gdc_wait()


@triton.jit
def release_next(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, once every program of this one has called it. Makes no write visible."""
    if PDL:
        gdc_launch_dependents()
