"""The rows of a grouped product that no expert writes: zeros, or in strict mode NaN for an invalid id."""

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...schedule import INVALID, Plan
from .launch import launch
from .pdl import await_previous, chained, release_next

_INVALID = tl.constexpr(INVALID)
_ROWS = 32


@triton.jit(do_not_specialize=["sorted_rows", "last_end", "status", "rows"])
def fill_unrouted_rows(
    sorted_rows: tl.tensor | None,
    last_end: tl.tensor | None,
    status: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Runs beside the GEMM, which writes the other rows, and which releases this kernel after its own wait."""
    release_next(PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    if sorted_rows is None:
        place = tl.where((row >= tl.load(last_end)) & (row < rows), -1, 0)
    else:
        place = tl.load(sorted_rows + row, row < rows, 0)

    if tl.min(place) < 0:
        value = tl.zeros([ROWS, 128], tl.float32)
        if status is not None:
            tl.store(status, 1, tl.min(place) == _INVALID)
            value = tl.where(place == _INVALID, float("nan"), value)
        for start in range(0, outputs, 128):
            column = start + tl.arange(0, 128)[None, :]
            tl.store(out + row.to(tl.int64) * outputs + column, value, (place < 0) & (column < outputs))
    await_previous(PDL)


def fill_unrouted(
    out: torch.Tensor, plan: Plan | None, ends: torch.Tensor | None, status: torch.Tensor | None, gpu: Gpu | None
) -> None:
    """To be launched right after the GEMM. The arguments are as in `Matmul`."""
    (rows, outputs), pdl = out.shape, chained(gpu)
    sorted_rows, last_end = None if plan is None else plan.rows, None if ends is None else ends[-1:]
    arguments = sorted_rows, last_end, status, out, rows, outputs, _ROWS, pdl
    launch(fill_unrouted_rows, -(-rows // _ROWS), *arguments, num_warps=4, launch_pdl=pdl)
