"""The path for all but the smallest batches: routes are sorted by expert, and multiplied in tiles."""

from typing import Any, NamedTuple, Protocol

import torch
from triton.experimental.gluon import language as gl

from ....device import Gpu
from ....formats.fp8_block import FP8
from ....routing import top_k_of
from ....weights import Rows, gate_and_up
from ... import Layer, Matmul, Numerics, Term
from ...common.combine import combine
from ...common.launch import launch
from ...common.quantize import BLOCK, empty_rows, quantize_by_row, quantize_into
from ...common.sorting import counts_bytes, route_and_plan
from ...common.unrouted import fill_unrouted
from ..inputs import contiguous, needs_copy, readable
from ..operands import flat_matrix
from .queue import clear_ticket
from .records import Fusion, Gemm, LoraTerm, Worklist

_SPACING = 8192  # what rounding up each buffer of the scratch can add
_WEIGHT_AT = {"output": None, "intermediate": "result", "input": "product"}


class TiledKernel(Protocol):
    """What differs between GPUs: each backend's `tiled` module."""

    FEW_ROWS: int
    """For each expert, on average: up to here, a variant with narrower tiles is faster."""

    def numerics(self, work: Layer | Matmul, narrow: bool) -> Numerics: ...

    def run_gemms(
        self, gemms: tuple[Gemm, ...], matrices: tuple[Rows, ...], work: Worklist, narrow: bool, gpu: Gpu
    ) -> None:
        """`matrices` are the first GEMM's low and high halves, then the second GEMM's weight if there is one."""


class _Input(NamedTuple):
    rows: torch.Tensor
    scale: Any = None  # for each 128 values of FP8 rows
    terms: int = 1
    factor: Any = None  # for each whole row


def forward(kernel: TiledKernel, layer: Layer) -> None:
    experts, gpu, numerics, narrow = layer.experts, layer.gpu, _numerics(kernel, layer), is_narrow(kernel, layer)
    assert gpu is not None
    local, hidden, intermediate = experts.down.shape
    x = _first_input(layer, numerics)
    counters = x.rows.new_empty(2 + local, dtype=torch.int32)
    routing, plan = route_and_plan(layer.routing, local, experts.placement, gpu, counters)
    if _quantizes_blocks(layer, numerics):
        quantize_into(layer.x, x.rows, x.scale, gpu, beside_sort=True)
    routes, terms = plan.routes.shape[0], numerics.terms
    scale = x.scale.new_empty((routes, -(-intermediate // BLOCK))) if numerics.scaled == "block" else None
    between = _Input(x.rows.new_empty((routes, terms * intermediate), dtype=_unscaled_dtype(numerics)), scale, terms)
    parts = x.rows.new_empty((routes, hidden), dtype=numerics.outputs)

    (gate, up), down = gate_and_up(experts), Rows(experts.down)
    weight_at, round_to_bf16 = _WEIGHT_AT[experts.weight_on], experts.rounding == "deepseek_v4"
    fusion = Fusion(x.terms, terms, experts.activation, gate is not None, weight_at, round_to_bf16, gather=True)
    first = _gemm(x, gate or up, up, intermediate, between.rows, scale, fusion)
    first = first._replace(table=experts.activation_table, kept=layer.kept)
    weights = contiguous(routing.weights) if weight_at else None
    work = Worklist(plan.offsets, plan.routes, weights, counters, 1, local, routes, plan.rows.shape[1])
    gemms, matrices = (first,), (gate or up, up)
    if numerics.scaled == "row":  # a row's scale is known only once all of its tiles are done
        kernel.run_gemms(gemms, matrices, work, narrow, gpu)
        codes, factors = quantize_by_row(between.rows, None, numerics.intermediate, gpu, plan.offsets[-1:])
        between, work = _Input(codes, factor=factors), work._replace(counters=counters[1:])
        gemms, matrices = (), (down,)
    second = _gemm(between, down, down, hidden, parts, None, Fusion(terms, round_to_bf16=round_to_bf16))
    kernel.run_gemms((*gemms, second), (*matrices, down), work, narrow, gpu)
    combine(parts, plan, routing, layer)


def grouped_mm(kernel: TiledKernel, matmul: Matmul, lora: tuple[Term, ...] = (), transposed: bool = False) -> None:
    """Plus `lora`. If `transposed`, rows of bf16 multiply a quantised weight as it stands, with no bias."""
    weight, plan, rows = Rows(matmul.weight), matmul.plan, matmul.out.shape[0]
    assert matmul.gpu is not None
    experts, outputs = matmul.weight.shape[0], matmul.out.shape[1]
    counters = matmul.out.new_empty(1, dtype=torch.int32)
    launch(clear_ticket, 1, counters, num_warps=1)
    numerics = _numerics(kernel, matmul)
    x = _Input(*readable(matmul.x, None, matmul.x.dtype)) if transposed else _first_input(matmul, numerics)
    if not transposed and _quantizes_blocks(matmul, numerics):
        quantize_into(matmul.x, x.rows, x.scale, matmul.gpu)
    weight_at = None if matmul.route_weights is None else "result"
    sorts, ranks = plan is not None, tuple(low.shape[1] for low, _ in lora)
    fusion = Fusion(x.terms, weight_at=weight_at, gather=sorts, scatter=sorts, transposed=transposed, ranks=ranks)
    if plan is None:
        work = Worklist(matmul.ends, None, matmul.route_weights, counters, 0, experts, rows, 1)
    else:
        per_input_row = rows // matmul.x.shape[0]
        work = Worklist(plan.offsets, plan.routes, matmul.route_weights, counters, 1, experts, rows, per_input_row)
    gemm = _gemm(x, weight, weight, outputs, matmul.out, None, fusion)
    if lora:
        gemm = gemm._replace(lora=tuple(LoraTerm(low, b.data, *b.data.stride()) for low, b in lora))
    kernel.run_gemms((gemm,), (weight, weight), work, is_narrow(kernel, matmul), matmul.gpu)
    fill_unrouted(matmul)


def scratch_bytes(kernel: TiledKernel, layer: Layer) -> int:
    x, numerics, (local, hidden, intermediate) = layer.x, _numerics(kernel, layer), layer.experts.down.shape

    def row_bytes(values: int, dtype: torch.dtype) -> int:
        return numerics.terms * values * dtype.itemsize + 4 * -(-values // BLOCK) * bool(numerics.scaled)

    is_copied = needs_copy(x, numerics.x) or _quantizes_rows(layer, numerics)
    per_token = row_bytes(hidden, numerics.x) if is_copied else 0
    if _quantizes_blocks(layer, numerics) and _borrows_out(layer):
        per_token = 4 * -(-hidden // BLOCK)
    per_route = row_bytes(intermediate, numerics.intermediate) + hidden * numerics.outputs.itemsize
    per_route += 20  # the routing and the plan
    if numerics.scaled == "row":
        per_route += intermediate * _unscaled_dtype(numerics).itemsize
    routes = len(x) * top_k_of(layer.routing)
    return len(x) * per_token + routes * per_route + counts_bytes(routes, local) + 8 * local + _SPACING


def is_narrow(kernel: TiledKernel, work: Layer | Matmul) -> bool:
    if isinstance(work, Matmul):
        return work.out.shape[0] <= kernel.FEW_ROWS * work.weight.shape[0]
    routes = work.x.shape[0] * top_k_of(work.routing)
    return routes <= kernel.FEW_ROWS * work.experts.total_experts and not work.batch_invariant


def _numerics(kernel: TiledKernel, work: Layer | Matmul) -> Numerics:
    return kernel.numerics(work, is_narrow(kernel, work))


def _unscaled_dtype(numerics: Numerics) -> torch.dtype:
    """That in which the first GEMM writes the intermediate."""
    if numerics.scaled != "row":
        return numerics.intermediate
    return torch.bfloat16 if numerics.intermediate == FP8 else torch.float32


def _quantizes_blocks(work: Layer | Matmul, numerics: Numerics) -> bool:
    return numerics.scaled == "block" and work.x_scale is None


def _quantizes_rows(work: Layer | Matmul, numerics: Numerics) -> bool:
    return numerics.scaled == "row" and FP8 in (numerics.x, work.x.dtype)


def _first_input(work: Layer | Matmul, numerics: Numerics) -> _Input:
    """Rows that are to be quantised in blocks are only allocated here."""
    if _quantizes_rows(work, numerics):
        codes, factors = quantize_by_row(work.x, work.x_scale, numerics.x, work.gpu)
        return _Input(codes, factor=factors)
    if not _quantizes_blocks(work, numerics):
        return _Input(*readable(work.x, work.x_scale, numerics.x))
    codes, scale = empty_rows(work.x, numerics.terms)
    if isinstance(work, Layer) and _borrows_out(work):
        codes = work.out.view(codes.dtype).as_strided(codes.shape, codes.stride())
    return _Input(codes, scale, numerics.terms)


def _borrows_out(layer: Layer) -> bool:
    """With one route a token, the codes of x would be a third of the scratch. `out` is idle until the GEMMs end."""
    return top_k_of(layer.routing) == 1 and layer.out.is_contiguous() and layer.out.data_ptr() % 16 == 0


def _gemm(
    x: _Input, low: Rows, high: Rows, outputs: int, out: torch.Tensor, out_scale: torch.Tensor | None, fusion: Fusion
) -> Gemm:
    halves, inputs = (flat_matrix(low), flat_matrix(high)), low.weight.shape[1 if fusion.transposed else 2]
    return Gemm(
        x.rows, x.rows.stride(0), x.scale, x.factor, *halves, inputs, outputs, out, out_scale, gl.constexpr(fusion)
    )
