"""The launches that make up a layer or a grouped product, and the types of what passes between them."""

import math

import torch

from ...device import Gpu
from ...formats.fp8_block import FP8
from ...routing import top_k_of
from ...weights import Rows, Weight, gate_and_up
from .. import Layer, Matmul, Numerics
from ..common.combine import combine, needs_combine
from ..common.numerics import weights_of
from ..common.quantize import BLOCK, quantize_by_row, quantize_rows
from ..common.sorting import counts_bytes, route_and_plan
from ..common.unrouted import fill_unrouted
from .formats import FORMATS
from .gemm import Operand, Schedule, gemm
from .tiles import KINDS, Tile, choose_tile

_INTERPRETER = Gpu("interpreter", 89, 1, 101376)
_LEAST_SCALED_BLOCK = 32  # of the intermediate: half of a tile's weight rows
_ALLOCATOR_ROUNDING = 12 * 512


def decline(work: Layer | Matmul) -> str | None:
    for weight in weights_of(work):
        if weight.format not in FORMATS:
            return f"it has no loop for {weight.format} weights"
        if reason := FORMATS[weight.format].decline(weight, work.x.dtype):
            return reason
    return None


def forward(layer: Layer) -> None:
    experts, gpu = layer.experts, layer.gpu
    routing, plan = route_and_plan(layer.routing, experts.num_experts, experts.placement, gpu)
    gate, up = gate_and_up(experts)
    first = (up,) if gate is None else (gate, up)
    routes, top_k = plan.rows.numel(), plan.rows.shape[1]
    rows_per_expert = None if layer.batch_invariant else routes / experts.total_experts
    numerics = _numerics(layer)
    native_fp8 = numerics.intermediate == FP8

    x = _input(layer, top_k, numerics)
    tile = _tile(x, up.weight, rows_per_expert, gpu, native_fp8)
    hidden = _intermediate(layer, routes, tile.block_n // len(first), numerics)
    if experts.weight_on == "output":
        schedule = Schedule(plan.offsets, plan.routes)
    else:
        schedule = Schedule(plan.offsets, plan.routes, routing.weights, experts.weight_on == "input")
    rounded, table = experts.rounding == "deepseek_v4", experts.activation_table
    gemm(
        x,
        first,
        schedule,
        hidden,
        tile,
        gpu,
        native_fp8,
        activation=experts.activation,
        table=table,
        kept=layer.kept,
        round_to_bf16=rounded,
    )
    if numerics.scaled == "row":
        hidden = _by_row(hidden, gpu, plan.offsets[-1:])

    down, tile = (Rows(experts.down),), _tile(hidden, experts.down, rows_per_expert, gpu, native_fp8)
    if needs_combine(layer):
        parts = layer.x.new_empty((routes, experts.hidden_size), dtype=numerics.outputs)
        gemm(hidden, down, Schedule(plan.offsets, plan.routes), Operand(parts), tile, gpu, native_fp8)
        combine(parts, plan, routing, layer)
    else:
        schedule = Schedule(plan.offsets, plan.routes, routing.weights if experts.weight_on == "output" else None)
        gemm(hidden, down, schedule, Operand(layer.out, routes_per_row=1), tile, gpu, native_fp8)
        fill_unrouted(layer.out, plan, None, layer.status, gpu)


def grouped_mm(matmul: Matmul) -> None:
    weight, plan, rows = matmul.weight, matmul.plan, matmul.out.shape[0]
    route_weights = None if matmul.route_weights is None else matmul.route_weights[:, None]
    numerics = _numerics(matmul)
    native_fp8 = numerics.intermediate == FP8
    if plan is None:
        assert matmul.ends is not None
        schedule = Schedule(matmul.ends, None, route_weights)
        x, out = _input(matmul, 0, numerics), Operand(matmul.out)
    else:
        schedule = Schedule(plan.offsets, plan.routes, route_weights)
        x, out = _input(matmul, rows // matmul.x.shape[0], numerics), Operand(matmul.out, routes_per_row=1)
    tile = _tile(x, weight, rows / weight.shape[0], matmul.gpu, native_fp8)
    gemm(x, (Rows(weight),), schedule, out, tile, matmul.gpu, native_fp8)
    fill_unrouted(matmul.out, plan, matmul.ends, matmul.status, matmul.gpu)


def scratch_bytes(layer: Layer) -> int:
    experts, (tokens, hidden) = layer.experts, layer.x.shape
    inner, top_k = experts.intermediate_size, top_k_of(layer.routing)
    numerics = _numerics(layer)
    per_token = hidden + 4 * -(-hidden // BLOCK) if numerics.x != layer.x.dtype or numerics.scaled == "row" else 0
    per_route = inner * numerics.intermediate.itemsize + bool(numerics.scaled) * 4 * -(-inner // _LEAST_SCALED_BLOCK)
    per_route += 2 * inner * (numerics.scaled == "row")  # before it is rounded
    per_route += hidden * numerics.outputs.itemsize * needs_combine(layer)
    per_route += 16  # an id, a weight and two entries of the plan
    counts = counts_bytes(tokens * top_k, experts.num_experts)
    return tokens * (per_token + top_k * per_route) + counts + _ALLOCATOR_ROUNDING


def _numerics(work: Layer | Matmul) -> Numerics:
    return FORMATS[weights_of(work)[0].format].numerics(work)


def _input(work: Layer | Matmul, routes_per_row: int, numerics: Numerics) -> Operand:
    if numerics.scaled == "row":
        return _by_row(Operand(work.x, work.x_scale, BLOCK, routes_per_row), work.gpu)
    if numerics.x == FP8 and work.x_scale is None:
        codes, scale = quantize_rows(work.x, 1, work.gpu)
        return Operand(codes[:, 0], scale, BLOCK, routes_per_row)
    return Operand(work.x, work.x_scale, BLOCK, routes_per_row)


def _by_row(x: Operand, gpu: Gpu | None, end: torch.Tensor | None = None) -> Operand:
    codes, factors = quantize_by_row(x.data, x.scale, FP8, gpu, end, in_order=True)
    return Operand(codes, factors[:, None], 0, x.routes_per_row)


def _intermediate(layer: Layer, routes: int, block: int, numerics: Numerics) -> Operand:
    inner = layer.experts.intermediate_size
    rows = layer.x.new_empty(
        (routes, inner), dtype=torch.bfloat16 if numerics.scaled == "row" else numerics.intermediate
    )
    if numerics.scaled != "block":
        return Operand(rows)
    return Operand(rows, layer.x.new_empty((routes, -(-inner // block)), dtype=torch.float32), block)


def _tile(x: Operand, weight: Weight, rows_per_expert: float | None, gpu: Gpu | None, native_fp8: bool) -> Tile:
    loops = FORMATS[weight.format]
    kind = loops.tile_kind(weight, x.data.dtype, x.scale is not None, native_fp8)
    block_k = x.block or BLOCK  # a step has one scale of each kind that multiplies its product
    if KINDS[kind].scales_products:
        block_k = math.gcd(block_k, loops.layout_of(weight).block_inputs)
    if weight.shape[2] % 16:  # rows are then loaded a value at a time, which takes many registers
        block_k = min(block_k, 32)
    return choose_tile(kind, rows_per_expert, block_k, gpu or _INTERPRETER)
