"""The launches that make up a layer or a grouped product, and the types of what passes between them."""

import math

import torch

from ...device import Gpu
from ...formats.fp8_block import FP8
from ...routing import top_k_of
from ...weights import Rows, Weight, gate_and_up
from .. import Layer, Matmul
from ..common.combine import combine
from ..common.quantize import BLOCK, quantize_rows
from ..common.sorting import counts_bytes, route_and_plan
from ..common.unrouted import fill_unrouted
from .gemm import Operand, Schedule, gemm
from .tiles import Tile, choose_tile

_INTERPRETER = Gpu("interpreter", 89, 1, 101376)
_LEAST_SCALED_BLOCK = 32  # of the intermediate: half of a tile's weight rows
_ALLOCATOR_ROUNDING = 12 * 512


def decline(work: Layer | Matmul) -> str | None:
    weights = _weights(work)
    if weights[0].format == "mxfp4_packed":
        return "it reads MXFP4 in checkpoint layout, which `unprepare` gives back"
    if work.x.dtype == torch.float32 and weights[0].data.dtype != torch.float32:
        return "it takes fp32 x only with fp32 weights"
    for weight in weights:
        if weight.block is not None and weight.block[1] % 16:
            return f"it needs FP8 blocks of a multiple of 16 inputs, and these have {weight.block[1]}"
    return None


def forward(layer: Layer) -> None:
    experts, gpu = layer.experts, layer.gpu
    routing, plan = route_and_plan(layer.routing, experts.num_experts, experts.placement, gpu)
    gate, up = gate_and_up(experts)
    first = (up,) if gate is None else (gate, up)
    routes, top_k = plan.rows.numel(), plan.rows.shape[1]
    rows_per_expert = None if layer.batch_invariant else routes / experts.total_experts
    native_fp8 = _native_fp8(layer)

    x = _input(layer, top_k, native_fp8)
    tile = _tile(x, up.weight, rows_per_expert, gpu, native_fp8)
    hidden = _intermediate(layer, routes, tile.weight_rows // len(first), native_fp8)
    if experts.weight_on == "output":
        schedule = Schedule(plan.offsets, plan.routes)
    else:
        schedule = Schedule(plan.offsets, plan.routes, routing.weights, experts.weight_on == "input")
    rounded = experts.rounding == "deepseek_v4"
    gemm(x, first, schedule, hidden, tile, gpu, native_fp8, activation=experts.activation, round_to_bf16=rounded)

    parts = Operand(layer.x.new_empty((routes, experts.hidden_size), dtype=_parts_dtype(layer)))
    tile = _tile(hidden, experts.down, rows_per_expert, gpu, native_fp8)
    gemm(hidden, (Rows(experts.down),), Schedule(plan.offsets, plan.routes), parts, tile, gpu, native_fp8)
    combine(parts.data, plan, routing, layer)


def grouped_mm(matmul: Matmul) -> None:
    weight, plan, rows = matmul.weight, matmul.plan, matmul.out.shape[0]
    route_weights = None if matmul.route_weights is None else matmul.route_weights[:, None]
    native_fp8 = _native_fp8(matmul)
    if plan is None:
        assert matmul.ends is not None
        schedule = Schedule(matmul.ends, None, route_weights)
        x, out = _input(matmul, 0, native_fp8), Operand(matmul.out)
    else:
        schedule = Schedule(plan.offsets, plan.routes, route_weights)
        x, out = _input(matmul, rows // matmul.x.shape[0], native_fp8), Operand(matmul.out, routes_per_row=1)
    tile = _tile(x, weight, rows / weight.shape[0], matmul.gpu, native_fp8)
    gemm(x, (Rows(weight),), schedule, out, tile, matmul.gpu, native_fp8)
    fill_unrouted(matmul)


def scratch_bytes(layer: Layer) -> int:
    experts, (tokens, hidden) = layer.experts, layer.x.shape
    inner, top_k = experts.intermediate_size, top_k_of(layer.routing)
    native_fp8 = _native_fp8(layer)
    dtype, scaled = _intermediate_type(layer, native_fp8)
    per_token = hidden + 4 * -(-hidden // BLOCK) if native_fp8 and layer.x_scale is None else 0
    per_route = inner * dtype.itemsize + scaled * 4 * -(-inner // _LEAST_SCALED_BLOCK)
    per_route += hidden * _parts_dtype(layer).itemsize
    per_route += 16  # an id, a weight and two entries of the plan
    counts = counts_bytes(tokens * top_k, experts.num_experts)
    return tokens * (per_token + top_k * per_route) + counts + _ALLOCATOR_ROUNDING


def _weights(work: Layer | Matmul) -> tuple[Weight, ...]:
    """One for each GEMM. They have one format and dtype, but their FP8 blocks may differ."""
    return (work.weight,) if isinstance(work, Matmul) else (gate_and_up(work.experts)[1].weight, work.experts.down)


def _native_fp8(work: Layer | Matmul) -> bool:
    """Whether FP8 goes to the tensor cores as it is. Their sums of FP8 are too coarse for "high"."""
    for weight in _weights(work):
        if weight.block is None or weight.block[1] % 32:
            return False
    return work.precision == "fast" and (work.gpu or _INTERPRETER).capability >= 89


def _input(work: Layer | Matmul, routes_per_row: int, native_fp8: bool) -> Operand:
    if native_fp8 and work.x_scale is None:
        codes, scale = quantize_rows(work.x, 1, work.gpu)
        return Operand(codes[:, 0], scale, BLOCK, routes_per_row)
    return Operand(work.x, work.x_scale, BLOCK, routes_per_row)


def _intermediate(layer: Layer, routes: int, block: int, native_fp8: bool) -> Operand:
    inner = layer.experts.intermediate_size
    dtype, scaled = _intermediate_type(layer, native_fp8)
    scale = layer.x.new_empty((routes, -(-inner // block)), dtype=torch.float32) if scaled else None
    return Operand(layer.x.new_empty((routes, inner), dtype=dtype), scale, block if scaled else BLOCK)


def _intermediate_type(layer: Layer, native_fp8: bool) -> tuple[torch.dtype, bool]:
    """Its dtype, and whether it has a scale for each block."""
    down = layer.experts.down
    if down.format == "fp8_block":
        return FP8 if native_fp8 else torch.float16, True
    if down.format == "mxfp4":
        return torch.bfloat16, False
    return down.data.dtype, down.data.dtype == torch.float16 and layer.precision == "high"


def _parts_dtype(layer: Layer) -> torch.dtype:
    if layer.experts.rounding == "deepseek_v4":
        return torch.bfloat16
    if layer.precision == "high":
        return torch.float32
    return layer.out.dtype if layer.x.dtype == FP8 else layer.x.dtype


def _tile(x: Operand, weight: Weight, rows_per_expert: float | None, gpu: Gpu | None, native_fp8: bool) -> Tile:
    if weight.format == "mxfp4" and x.data.dtype != torch.bfloat16:
        kind = "mxfp4, converted x"
    elif weight.format == "mxfp4":
        kind = "mxfp4" if weight.data.stride(2) == 1 else "input-major mxfp4"
    elif weight.format == "fp8_block":
        kind = "fp8" if native_fp8 else "decoded fp8"
    elif weight.data.dtype == torch.float32:
        kind = "fp32"
    else:
        kind = "16-bit" if x.scale is None else "scaled 16-bit"
    depth = math.gcd(x.block, weight.block[1] if weight.block else 0)  # a step has one scale of each kind
    if weight.shape[2] % 16:  # rows are then loaded a value at a time, which takes many registers
        depth, kind = min(depth, 32), "unaligned 16-bit" if kind == "16-bit" else kind
    return choose_tile(kind, rows_per_expert, depth, gpu or _INTERPRETER)
