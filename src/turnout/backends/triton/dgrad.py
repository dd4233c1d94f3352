"""The grouped GEMM that sums over a weight's outputs: input gradients in every format, and both halves of LoRA.

Scales vary along that sum, so each tile of a weight is decoded, scaled and rounded to the rows' dtype on the chip.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...schedule import Plan, most_tiles
from ...weights import Rows
from .. import Term
from ..common.launch import launch
from ..common.padding import whole_warps
from ..common.unrouted import fill_unrouted
from .formats import FORMATS
from .formats.matrix import Matrix, WeightLayout, global_scales, matrix_of
from .gemm import find_expert, span, split_place
from .tiles import Tile, dgrad_tile, side_for


@dataclass(frozen=True)
class Reading:
    """What the loop over one weight is compiled for."""

    layout: WeightLayout
    block_k: int


class DgradTerm(NamedTuple):
    """A `Term` as the kernel takes it."""

    rows: Any
    strides: tuple[int, ...]
    routes_per_row: int
    matrix: Matrix
    outputs: int
    reading: Any


@triton.jit(do_not_specialize=["offsets", "routes", "experts", "rows"])
def dgrad_gemm(
    terms: tl.tuple,
    offsets: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    TERMS: tl.constexpr,
    ADD: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    LOAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """LOAD is for the terms whose weights are quantised, which have one format."""
    strips = tl.cdiv(inputs, TILE.block_n)
    expert, first_tile = find_expert(offsets + 1, experts, rows, tl.program_id(0) // strips, EXPERT_SLOTS, TILE.block_m)
    if expert >= experts:
        return
    begin, end = span(offsets + 1, expert, experts, rows)
    row_tile, strip = split_place(tl.program_id(0) - first_tile * strips, tl.cdiv(end - begin, TILE.block_m), strips)
    row = begin + row_tile * TILE.block_m + tl.arange(0, TILE.block_m)
    route = tl.load(routes + tl.minimum(row, end - 1))  # rows past the end repeat the last, and are not stored
    first = strip * TILE.block_n

    total = tl.full([TILE.block_m, TILE.block_n], 0.0, tl.float32)
    for i in tl.static_range(TERMS):
        total = _add_term(total, terms[i], route, expert.to(tl.int64), first, inputs, LOAD, TILE)

    column = first + tl.arange(0, TILE.block_n)[None, :]
    out += route.to(tl.int64)[:, None] * inputs + column
    inside = (row < end)[:, None] & (column < inputs)
    if ADD:
        total += tl.load(out, inside, 0.0).to(tl.float32)
    tl.store(out, total, inside)


@triton.jit
def _add_term(
    total: tl.tensor,
    term: DgradTerm,
    route: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    LOAD: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    READING: tl.constexpr = term.reading.value
    LAYOUT: tl.constexpr = READING.layout
    WIDTH: tl.constexpr = TILE.block_n
    STAGES: tl.constexpr = TILE.num_stages
    rows = term.rows + (route // term.routes_per_row).to(tl.int64)[:, None] * term.strides[0]
    tl.assume(term.outputs > 0)  # a path around the loop makes ptxas serialise wgmma
    for start in tl.range(0, term.outputs, READING.block_k, num_stages=STAGES):
        output = start + tl.arange(0, READING.block_k)
        left = tl.load(rows + output.to(tl.int64)[None, :] * term.strides[1], output[None, :] < term.outputs, 0.0)
        if term.matrix.scale is None:
            right = _load_dense(term, expert, output, first, inputs, WIDTH)
        else:
            output = tl.minimum(output, term.outputs - 1)  # these meet zeros
            right = LOAD(term.matrix, expert, output, start, first, inputs, LAYOUT, WIDTH)
            if term.matrix.global_scale is not None:
                right = right.to(tl.float32) * global_scales(term.matrix, expert, output)
        total = tl.dot(
            left, right.to(left.dtype), total, input_precision="ieee" if right.dtype == left.dtype else "tf32"
        )
    return total


@triton.jit
def _load_dense(
    term: DgradTerm, expert: tl.tensor, output: tl.tensor, first: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    strides, row, column = term.matrix.strides, output[:, None], first + tl.arange(0, WIDTH)[None, :]
    at = expert * strides[0] + row.to(tl.int64) * strides[1] + column.to(tl.int64) * strides[2]
    return tl.load(term.matrix.data + at, (row < term.outputs) & (column < inputs), 0.0)


def multiply(terms: tuple[Term, ...], plan: Plan, out: torch.Tensor, add: bool, gpu: Gpu | None) -> None:
    (rows, inputs), weight = out.shape, terms[0].weight
    experts = weight.shape[0]
    tile = dgrad_tile(terms, gpu)
    launch(
        dgrad_gemm,
        most_tiles(rows, experts, tile.block_m) * -(-inputs // tile.block_n),
        tuple([_dgrad_term(term, rows, tile, gpu) for term in terms]),
        *(plan.offsets, plan.routes, experts, rows, out, inputs, len(terms), add, whole_warps(experts)),
        *(FORMATS[weight.format].load, tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=tile.maxnreg,
    )
    if not add:
        fill_unrouted(out, plan, None, None, gpu)


def _dgrad_term(term: Term, routes: int, tile: Tile, gpu: Gpu | None) -> DgradTerm:
    rows, weight = term
    outputs = weight.shape[1]
    reading = Reading(FORMATS[weight.format].layout_of(weight), min(tile.block_k, side_for(outputs)))
    matrix = matrix_of(Rows(weight), gpu is not None and gpu.capability >= 89)._replace(bias=None, bias_strides=())
    return DgradTerm(rows, rows.stride(), routes // rows.shape[0], matrix, outputs, tl.constexpr(reading))
