"""Programmatic dependent launch: a kernel starts while the one before it is still running.

A kernel launched with `launch_pdl=True` must call `await_previous` before it touches global memory that an earlier
kernel may still read or write. It must do so on every path, or its own successor could overtake both.

A kernel may read before its own wait what was written two launches back, if the kernel between them uses
`pass_on`. In PTX's terms, that kernel's wait makes those writes visible to it alone, and `launch_dependents` orders no
memory; the release fence between the two carries them on to the next grid.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...device import Gpu

# One thread's signal counts for its block, and a fence stalls only the warp that it is in.
_FENCED_RELEASE = tl.constexpr("""{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x;
setp.eq.u32 first, thread, 0; @first fence.release.gpu; @first griddepcontrol.launch_dependents; } // $0""")


def chained(gpu: Gpu | None) -> bool:
    """The value of both `launch_pdl` and the kernel's `PDL`."""
    return gpu is not None and gpu.capability >= 90 and gpu.pdl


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


@triton.jit
def pass_on(PDL: tl.constexpr) -> None:
    """Awaits the kernel before, and then releases the next, which may read at once what the earlier ones wrote."""
    await_previous(PDL)
    release_fenced(PDL)


@triton.jit
def release_fenced(PDL: tl.constexpr) -> None:
    """`release_next`, which also passes on what this kernel itself may read before its wait."""
    if PDL:
        tl.inline_asm_elementwise(_FENCED_RELEASE, "=r", [], tl.int32, False, 1)
