"""The path for all but the smallest batches: routes are sorted by expert, and multiplied in tiles by wgmma."""

from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl

from .....routing import top_k_of
from .....weights import Rows, Weight, gate_and_up
from .... import Layer, Matmul, Term
from ....common.combine import combine
from ....common.launch import launch
from ....common.quantize import BLOCK, empty_rows, quantize_into
from ....common.sorting import counts_bytes, route_and_plan
from ....common.unrouted import fill_unrouted
from ...inputs import contiguous, needs_copy, readable
from ...operands import matrix_of
from ..pipeline.records import Phase, Recipe, Routes, Side
from .kernel import run_phases
from .scheduler import hopper_clear_ticket

_FEW_ROWS = 24  # for each expert, on average: up to here, narrower tiles in a deeper ring are faster
_SPACING = 8192  # what rounding up each buffer of the scratch can add
_WEIGHT_AT = {"output": None, "intermediate": "result", "input": "product"}


class _Input(NamedTuple):
    rows: torch.Tensor
    scale: Any  # a tensor for FP8 rows, or None
    terms: int


def forward(layer: Layer) -> None:
    experts, gpu = layer.experts, layer.gpu
    assert gpu is not None
    local, hidden, intermediate = experts.down.shape
    x, terms = _first_input(layer, experts.down), _terms(layer, experts.down)
    counters = x.rows.new_empty(1 + local, dtype=torch.int32)
    routing, plan = route_and_plan(layer.routing, local, experts.placement, gpu, counters)
    if _quantizes(layer, experts.down):
        quantize_into(layer.x, x.rows, x.scale, gpu, beside_sort=True)
    routes = plan.routes.shape[0]
    scale = None if x.scale is None else x.scale.new_empty((routes, -(-intermediate // BLOCK)))
    between = _Input(x.rows.new_empty((routes, terms * intermediate)), scale, terms)
    parts = x.rows.new_empty((routes, hidden), dtype=_parts_dtype(layer))

    (gate, up), down = gate_and_up(experts), Rows(experts.down)
    weight_at, round_to_bf16 = _WEIGHT_AT[experts.weight_on], experts.rounding == "deepseek_v4"
    exact = layer.precision == "high"
    first = Recipe(x.terms, terms, experts.activation, gate is not None, exact, weight_at, round_to_bf16, gather=True)
    phases = (
        _phase(x, gate or up, up, intermediate, between.rows, scale, first),
        _phase(between, down, down, hidden, parts, None, Recipe(terms, round_to_bf16=round_to_bf16)),
    )
    weights = contiguous(routing.weights) if weight_at else None
    work = Routes(plan.offsets, plan.routes, weights, counters, 1, local, routes, plan.rows.shape[1])
    narrow = routes <= _FEW_ROWS * experts.total_experts and not layer.batch_invariant
    run_phases(phases, (gate or up, up, down), work, narrow, gpu)
    combine(parts, plan, routing, layer)


def grouped_mm(matmul: Matmul, sides: tuple[Term, ...] = (), transposed: bool = False) -> None:
    """Plus `sides`. If `transposed`, rows of bf16 multiply a quantised weight as it stands, with no bias."""
    weight, plan, rows = Rows(matmul.weight), matmul.plan, matmul.out.shape[0]
    assert matmul.gpu is not None
    experts, outputs = matmul.weight.shape[0], matmul.out.shape[1]
    counters = matmul.out.new_empty(1, dtype=torch.int32)
    launch(hopper_clear_ticket, 1, counters, num_warps=1)
    x = _Input(*readable(matmul.x, None, matmul.weight), 1) if transposed else _first_input(matmul, matmul.weight)
    if not transposed and _quantizes(matmul, matmul.weight):
        quantize_into(matmul.x, x.rows, x.scale, matmul.gpu)
    weight_at = None if matmul.route_weights is None else "result"
    sorts, ranks = plan is not None, tuple(low.shape[1] for low, _ in sides)
    recipe = Recipe(x.terms, weight_at=weight_at, gather=sorts, scatter=sorts, transposed=transposed, ranks=ranks)
    if plan is None:
        work = Routes(matmul.ends, None, matmul.route_weights, counters, 0, experts, rows, 1)
    else:
        per_input_row = rows // matmul.x.shape[0]
        work = Routes(plan.offsets, plan.routes, matmul.route_weights, counters, 1, experts, rows, per_input_row)
    phase = _phase(x, weight, weight, outputs, matmul.out, None, recipe)
    if sides:
        phase = phase._replace(sides=tuple(Side(low, b.data, *b.data.stride()) for low, b in sides))
    run_phases((phase,), (weight, weight), work, rows <= _FEW_ROWS * experts, matmul.gpu)
    fill_unrouted(matmul)


def scratch_bytes(layer: Layer) -> int:
    experts, x = layer.experts, layer.x
    local, hidden, intermediate = experts.down.shape

    def row_bytes(values: int) -> int:
        if experts.down.format == "fp8_block":
            return _terms(layer, experts.down) * values + 4 * -(-values // BLOCK)
        return 2 * values

    per_token = row_bytes(hidden) if _quantizes(layer, experts.down) or needs_copy(x, experts.down) else 0
    if _quantizes(layer, experts.down) and _borrows_out(layer):
        per_token = 4 * -(-hidden // BLOCK)
    per_route = row_bytes(intermediate) + hidden * _parts_dtype(layer).itemsize + 20  # and the routing and the plan
    routes = len(x) * top_k_of(layer.routing)
    return len(x) * per_token + routes * per_route + counts_bytes(routes, local) + 8 * local + _SPACING


def _terms(work: Layer | Matmul, weight: Weight) -> int:
    """Two FP8 terms hold a value about as well as fp16 does, and still go through the FP8 tensor cores."""
    return 2 if weight.format == "fp8_block" and work.precision == "high" else 1


def _parts_dtype(layer: Layer) -> torch.dtype:
    if layer.precision == "high":
        return torch.float32
    down = layer.experts.down
    return down.data.dtype if down.format == "dense" else torch.bfloat16


def _quantizes(work: Layer | Matmul, weight: Weight) -> bool:
    return weight.format == "fp8_block" and work.x_scale is None


def _first_input(work: Layer | Matmul, weight: Weight) -> _Input:
    """Rows that are to be quantised are only allocated here."""
    if not _quantizes(work, weight):
        return _Input(*readable(work.x, work.x_scale, weight), 1)
    terms = _terms(work, weight)
    codes, scale = empty_rows(work.x, terms)
    if isinstance(work, Layer) and _borrows_out(work):
        codes = work.out.view(-1).view(codes.dtype)[: codes.numel()].view(codes.shape)
    return _Input(codes, scale, terms)


def _borrows_out(layer: Layer) -> bool:
    """With one route a token, the codes of x would be a third of the scratch. `out` is idle until the GEMMs end."""
    return top_k_of(layer.routing) == 1 and layer.out.is_contiguous() and layer.out.data_ptr() % 16 == 0


def _phase(
    x: _Input, low: Rows, high: Rows, outputs: int, out: torch.Tensor, out_scale: torch.Tensor | None, recipe: Recipe
) -> Phase:
    halves, inputs = (matrix_of(low), matrix_of(high)), low.weight.shape[1 if recipe.transposed else 2]
    return Phase(x.rows, x.rows.stride(0), x.scale, *halves, inputs, outputs, out, out_scale, gl.constexpr(recipe))
