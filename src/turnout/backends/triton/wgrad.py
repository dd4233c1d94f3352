"""The weight-gradient GEMM. One program sums a tile over all of its expert's routes, so the order is fixed."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...schedule import Plan
from ..common.launch import launch
from .gemm import span
from .gradient_tiles import outer_block


class Side(NamedTuple):
    """One of the two operands."""

    rows: Any
    strides: tuple[int, ...]
    columns: int
    routes_per_row: Any  # a constexpr, as each step divides by it


@triton.jit(do_not_specialize=["offsets", "routes", "experts", "rows"])
def weight_gradient_gemm(
    left: Side,
    right: Side,
    offsets: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    across, down = tl.cdiv(right.columns, BLOCK.width), tl.cdiv(left.columns, BLOCK.height)
    expert, place = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    output = place // across * BLOCK.height + tl.arange(0, BLOCK.height)
    column = place % across * BLOCK.width + tl.arange(0, BLOCK.width)
    begin, end = span(offsets + 1, expert, experts, rows)

    total = tl.full([BLOCK.height, BLOCK.width], 0.0, tl.float32)
    steps = tl.maximum(tl.cdiv(end - begin, BLOCK.depth), 1)  # an empty expert takes one, with every row masked
    tl.assume(steps > 0)  # a path around the loop makes ptxas serialise wgmma
    for step in range(steps):
        row = begin + step * BLOCK.depth + tl.arange(0, BLOCK.depth)
        route = tl.load(routes + tl.minimum(row, rows - 1)).to(tl.uint32)  # a mask would be carried through the stages
        lefts, rights = _gather(left, route, row < end, output), _gather(right, route, row < end, column)
        total = tl.dot(lefts.T, rights, total, input_precision="ieee")

    out += expert.to(tl.int64) * out_strides[0]
    at = output.to(tl.int64)[:, None] * out_strides[1] + column.to(tl.int64)[None, :] * out_strides[2]
    tl.store(out + at, total, (output < left.columns)[:, None] & (column < right.columns)[None, :])


@triton.jit
def _gather(side: Side, route: tl.tensor, live: tl.tensor, column: tl.tensor) -> tl.tensor:
    first = side.rows + (column % side.columns).to(tl.int64)[None, :] * side.strides[1]  # cheaper than a mask
    row = (route // side.routes_per_row).to(tl.int64)[:, None]
    return tl.load(first + row * side.strides[0], live[:, None], 0.0)


def sum_outer_products(left: torch.Tensor, right: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
    experts, height, width = out.shape
    # A narrow side must be the width, as a product's height is at least 64. Otherwise stores run along the width.
    if height < width if min(height, width) <= 64 else out.stride(1) < out.stride(2):
        left, right, out, height, width = right, left, out.mT, width, height
    block, rows = outer_block(height, width, left.dtype, gpu), plan.routes.shape[0]
    launch(
        weight_gradient_gemm,
        experts * -(-height // block.height) * -(-width // block.width),
        *(Side(each, each.stride(), each.shape[1], tl.constexpr(rows // each.shape[0])) for each in (left, right)),
        *(plan.offsets, plan.routes, experts, rows, out, out.stride(), block),
        num_warps=block.warps,
        num_stages=block.stages,
        maxnreg=block.registers,
    )
