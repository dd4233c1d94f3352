"""The weight-gradient GEMM. One program sums a tile over all of its expert's routes, so the order is fixed."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...schedule import Plan
from ..common.launch import launch
from .gemm import span
from .tiles import wgrad_tile


class WgradOperand(NamedTuple):
    """One of the two operands."""

    rows: Any
    strides: tuple[int, ...]
    columns: int
    routes_per_row: Any  # a constexpr, as each step divides by it


@triton.jit(do_not_specialize=["offsets", "routes", "experts", "rows"])
def wgrad_gemm(
    left: WgradOperand,
    right: WgradOperand,
    offsets: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    PRECISION: tl.constexpr = "ieee" if out.dtype.element_ty == tl.float32 else "tf32"  # it matters to fp32 rows only
    across, down = tl.cdiv(right.columns, TILE.block_n), tl.cdiv(left.columns, TILE.block_m)
    expert, place = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    output = place // across * TILE.block_m + tl.arange(0, TILE.block_m)
    column = place % across * TILE.block_n + tl.arange(0, TILE.block_n)
    begin, end = span(offsets + 1, expert, experts, rows)

    total = tl.full([TILE.block_m, TILE.block_n], 0.0, tl.float32)
    steps = tl.maximum(tl.cdiv(end - begin, TILE.block_k), 1)  # an empty expert takes one, with every row masked
    tl.assume(steps > 0)  # a path around the loop makes ptxas serialise wgmma
    for step in range(steps):
        row = begin + step * TILE.block_k + tl.arange(0, TILE.block_k)
        route = tl.load(routes + tl.minimum(row, rows - 1)).to(tl.uint32)  # a mask would be carried through the stages
        lefts, rights = _gather(left, route, row < end, output), _gather(right, route, row < end, column)
        total = tl.dot(lefts.T, rights, total, input_precision=PRECISION)

    out += expert.to(tl.int64) * out_strides[0]
    at = output.to(tl.int64)[:, None] * out_strides[1] + column.to(tl.int64)[None, :] * out_strides[2]
    tl.store(out + at, total, (output < left.columns)[:, None] & (column < right.columns)[None, :])


@triton.jit
def _gather(operand: WgradOperand, route: tl.tensor, live: tl.tensor, column: tl.tensor) -> tl.tensor:
    first = operand.rows + (column % operand.columns).to(tl.int64)[None, :] * operand.strides[1]  # cheaper than a mask
    row = (route // operand.routes_per_row).to(tl.int64)[:, None]
    return tl.load(first + row * operand.strides[0], live[:, None], 0.0)


def wgrad(left: torch.Tensor, right: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
    experts, height, width = out.shape
    # A narrow side must be the width, as a product's height is at least 64. Otherwise stores run along the width.
    if height < width if min(height, width) <= 64 else out.stride(1) < out.stride(2):
        left, right, out, height, width = right, left, out.mT, width, height
    tile, rows = wgrad_tile(height, width, left.dtype, gpu), plan.routes.shape[0]
    launch(
        wgrad_gemm,
        experts * -(-height // tile.block_m) * -(-width // tile.block_n),
        *(
            WgradOperand(each, each.stride(), each.shape[1], tl.constexpr(rows // each.shape[0]))
            for each in (left, right)
        ),
        *(plan.offsets, plan.routes, experts, rows, out, out.stride(), tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=tile.maxnreg,
    )
