"""The path for all but the smallest batches: routes are sorted by expert, and multiplied in tiles."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from triton.experimental.gluon import language as gl

from ....activations import Activation
from ....device import Gpu
from ....formats.fp8_block import FP8
from ....routing import top_k_of
from ....weights import Rows, gate_and_up
from ... import Layer, Matmul, Numerics, Term
from ...common.combine import combine, needs_combine
from ...common.launch import launch
from ...common.numerics import wide_dtype
from ...common.quantize import BLOCK, empty_rows, quantize_by_row, quantize_into
from ...common.sorting import counts_bytes, route_and_plan
from ...common.unrouted import fill_unrouted
from ..formats import codec_of
from ..inputs import contiguous, needs_copy, readable
from ..operands import flat_matrix
from .queue import clear_ticket
from .records import Backward, Fusion, Gemm, LoraTerm, Worklist

_SPACING = 8192  # what rounding up each buffer of the scratch can add
_WEIGHT_AT = {"output": None, "intermediate": "result", "input": "product"}
_MANY_ROWS = 160  # for each expert, on average: more than any tile holds

Crowd = Literal["few", "some", "many"]  # the rows that an expert has


class TiledKernel(Protocol):
    """What differs between GPUs: each backend's `tiled` module."""

    FEW_ROWS: int
    """For each expert, on average: up to here, a variant with narrower tiles is faster."""

    STEP_MICROSECONDS: dict[int, float]
    """By the weights' bits: what a narrow tile takes for 128 inputs, if it has the memory to itself."""

    TAKES_SHARED: bool

    def numerics(self, work: Layer | Matmul, narrow: bool) -> Numerics: ...

    def run_gemms(
        self, gemms: tuple[Gemm, ...], matrices: tuple[Rows, ...], work: Worklist, crowd: Crowd, gpu: Gpu
    ) -> None:
        """`matrices` are the first GEMM's low and high halves, then the second GEMM's weight if there is one.

        With `TAKES_SHARED` it also takes one of two keywords, and a worklist without bounds:

        - `shared`, a `Chain` like the routed experts', for the tokens in order.
        - `beside`: the launch before is of this kernel too, and this one needs nothing that it writes.
        """


class _Input(NamedTuple):
    rows: torch.Tensor
    scale: Any = None  # for each 128 values of FP8 rows
    terms: int = 1
    factor: Any = None  # for each whole row


class Chain(NamedTuple):
    """The GEMMs of one launch, for the routed experts or for the shared one."""

    gemms: tuple[Gemm, ...]
    matrices: tuple[Rows, ...]  # as `run_gemms` takes them


def forward(kernel: TiledKernel, layer: Layer) -> None:
    experts, gpu, numerics, crowd = layer.experts, layer.gpu, _numerics(kernel, layer), crowd_of(kernel, layer)
    assert gpu is not None
    place, local = takes_shared(kernel, layer) if layer.runs_shared else None, experts.num_experts
    x = _first_input(layer, numerics)
    inputs = [(x, numerics)]
    if place == "beside" and not _reads_alike(numerics, other := _apart(kernel, layer)[1]):
        inputs.append((_first_input(layer.shared_alone(), other), other))
    counters = x.rows.new_empty(2 + local + 2 * (place == "beside"), dtype=torch.int32)
    routing, plan = route_and_plan(layer.routing, local, experts.placement, gpu, counters)
    for each, its_numerics in inputs:  # of two that differ, at most one is in blocks
        if _quantizes_blocks(layer, its_numerics):
            quantize_into(layer.x, each.rows, each.scale, gpu, beside_sort=True)

    (tokens, top_k), weight_at, inside = plan.rows.shape, _WEIGHT_AT[experts.weight_on], place == "inside"
    into_out = not needs_combine(layer)
    weights = contiguous(routing.weights) if weight_at or into_out else None
    work = Worklist(plan.offsets, plan.routes, weights, counters, 1, local, plan.routes.shape[0], top_k)
    chains = [_chain(layer, x, work.rows, numerics, weight_at, gather=True, with_shared=inside, into_out=into_out)]
    parts, shared, beside = chains[0].gemms[1].out, None, place == "beside"
    if inside:
        chains.append(_chain(layer.shared_alone(), x, tokens, numerics, weight_at, gather=True, with_shared=True))
        shared = chains[1].gemms[1].out
    elif beside:
        shared = _start_shared(kernel, layer, inputs[-1][0], counters[2 + local :])
    if _takes_two_launches(numerics):
        _run(kernel, [Chain(gemms[:1], matrices[:2]) for gemms, matrices in chains], work, crowd, gpu, beside)
        chains = [_second_alone(*each, numerics, gpu) for each in zip(chains, (plan.offsets[-1:], None), strict=False)]
        work, beside = work._replace(counters=counters[1:]), False
    _run(kernel, chains, work, crowd, gpu, beside)
    if into_out:
        fill_unrouted(layer.out, plan, None, layer.status, gpu)
    else:
        combine(parts, plan, routing, layer, shared=shared)


def _start_shared(kernel: TiledKernel, layer: Layer, x: _Input, counters: torch.Tensor) -> torch.Tensor:
    """Gives its rows. The routed experts' launch must follow at once, as it would overtake any other."""
    assert layer.gpu is not None
    alone, scale, tokens, (crowd, numerics) = (
        layer.shared_alone(),
        layer.shared_scale,
        x.rows.shape[0],
        _apart(kernel, layer),
    )
    weights = contiguous(scale[:, None]) if scale is not None and _weighs_inside(layer) else None
    weight_at = None if weights is None else _WEIGHT_AT[alone.experts.weight_on]
    chain = _chain(alone, x, tokens, numerics, weight_at, gather=False, with_shared=False)
    kernel.run_gemms(*chain, Worklist(None, None, weights, counters, 0, 1, tokens, 1), crowd, layer.gpu)
    return chain.gemms[1].out


def _chain(
    layer: Layer,
    x: _Input,
    rows: int,
    numerics: Numerics,
    weight_at: str | None,
    *,
    gather: bool,
    with_shared: bool,
    into_out: bool = False,
) -> Chain:
    """Both GEMMs, with new memory for their results, unless the second writes weighted rows `into_out`."""
    experts, terms, (_, hidden, intermediate) = layer.experts, numerics.terms, layer.experts.down.shape
    scale = x.scale.new_empty((rows, -(-intermediate // BLOCK))) if numerics.scaled == "block" else None
    between = _Input(x.rows.new_empty((rows, terms * intermediate), dtype=_unscaled_dtype(numerics)), scale, terms)
    parts = layer.out if into_out else x.rows.new_empty((rows, hidden), dtype=numerics.outputs)
    (gate, up), down = gate_and_up(experts), Rows(experts.down)
    plain = Fusion(terms, round_to_bf16=experts.rounding == "deepseek_v4", with_shared=with_shared)
    fusion = replace(plain, terms_in=x.terms, terms_out=terms, gather=gather)
    fusion = replace(fusion, activation=experts.activation, gated=gate is not None, weight_at=weight_at)
    first = _gemm(x, gate or up, up, intermediate, between.rows, scale, fusion)
    first = first._replace(table=experts.activation_table, kept=layer.kept)
    last = replace(plain, scatter=into_out, weight_at="result" if into_out and weight_at is None else None)
    return Chain((first, _gemm(between, down, down, hidden, parts, None, last)), (gate or up, up, down))


def _takes_two_launches(numerics: Numerics) -> bool:
    """A row's scale is known only once all of its tiles are done, and a launch multiplies in one type."""
    return numerics.scaled == "row" or numerics.x != numerics.intermediate


def _second_alone(chain: Chain, end: torch.Tensor | None, numerics: Numerics, gpu: Gpu) -> Chain:
    """Once the first has run, on its rows before `end`."""
    second, down = chain.gemms[1], chain.matrices[2]
    if numerics.scaled == "row":
        codes, factors = quantize_by_row(second.x, None, numerics.intermediate, gpu, end)
        second = second._replace(x=codes, x_stride=codes.stride(0), x_factor=factors)
    return Chain((second,), (down, down))


def _run(kernel: TiledKernel, chains: list[Chain], work: Worklist, crowd: Crowd, gpu: Gpu, beside: bool) -> None:
    options: dict[str, Any] = {"shared": chains[1]} if len(chains) > 1 else {"beside": True} if beside else {}
    kernel.run_gemms(*chains[0], work, crowd, gpu, **options)


def takes_shared(kernel: TiledKernel, layer: Layer) -> str | None:
    if not kernel.TAKES_SHARED:
        return None
    is_alike = _compiled_for(layer) == _compiled_for(layer.shared_alone())
    if is_alike and layer.experts.activation_table is None and not _weighs_inside(layer):
        return "inside"
    return None if _takes_two_launches(_apart(kernel, layer)[1]) else "beside"


def _weighs_inside(layer: Layer) -> bool:
    """Whether the shared expert has a scale that cannot wait for `combine`."""
    return layer.shared_scale is not None and layer.shared_alone().experts.weight_on != "output"


def _compiled_for(layer: Layer) -> tuple[Any, ...]:
    """All that a tile cannot choose at run time."""
    experts, (gate, up) = layer.experts, gate_and_up(layer.experts)
    weights = (gate or up).weight, up.weight, experts.down
    dtypes = [{name: tensor.dtype for name, tensor in weight.tensors().items()} for weight in weights]
    codec = codec_of(experts.down, wide_dtype(layer))
    form = experts.activation, gate is None, experts.rounding, experts.activation_table is None
    return experts.down.format, codec, dtypes, form


def _apart(kernel: TiledKernel, layer: Layer) -> tuple[Crowd, Numerics]:
    """For the shared expert in a launch of its own."""
    crowd = _crowd(kernel, layer.x.shape[0], 1, layer.batch_invariant)
    return crowd, kernel.numerics(layer.shared_alone(), crowd == "few")


def _reads_alike(first: Numerics, second: Numerics) -> bool:
    return (first.x, first.scaled, first.terms) == (second.x, second.scaled, second.terms)


def grouped_mm(
    kernel: TiledKernel,
    matmul: Matmul,
    lora: tuple[Term, ...] = (),
    transposed: bool = False,
    back_through: Activation | None = None,
    backward: Backward | None = None,
) -> None:
    """Plus `lora`. If `transposed`, rows of bf16 multiply a quantised weight as it stands, with no bias.

    The last two are as in `Fusion` and `Gemm`. Only Hopper's kernel has these options.
    """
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
    fusion = replace(fusion, back_through=back_through)
    if plan is None:
        work = Worklist(matmul.ends, None, matmul.route_weights, counters, 0, experts, rows, 1)
    else:
        per_input_row = rows // matmul.x.shape[0]
        work = Worklist(plan.offsets, plan.routes, matmul.route_weights, counters, 1, experts, rows, per_input_row)
    gemm = _gemm(x, weight, weight, outputs, matmul.out, None, fusion)._replace(backward=backward)
    if lora:
        gemm = gemm._replace(lora=tuple(LoraTerm(low, b.data, *b.data.stride()) for low, b in lora))
    kernel.run_gemms((gemm,), (weight, weight), work, crowd_of(kernel, matmul), matmul.gpu)
    if backward is None:  # whose `out` only the weight gradient reads, and only its routed rows
        fill_unrouted(matmul.out, plan, matmul.ends, matmul.status, matmul.gpu)


def scratch_bytes(kernel: TiledKernel, layer: Layer) -> int:
    numerics = _numerics(kernel, layer)
    routed = _scratch_bytes(layer, numerics, top_k_of(layer.routing), needs_combine(layer))
    if not layer.runs_shared:
        return routed
    is_inside = takes_shared(kernel, layer) == "inside"
    return routed + _scratch_bytes(layer.shared_alone(), numerics if is_inside else _apart(kernel, layer)[1], 1)


def _scratch_bytes(layer: Layer, numerics: Numerics, top_k: int, is_combined: bool = True) -> int:
    x, (local, hidden, intermediate) = layer.x, layer.experts.down.shape

    def row_bytes(values: int, dtype: torch.dtype) -> int:
        return numerics.terms * values * dtype.itemsize + 4 * -(-values // BLOCK) * bool(numerics.scaled)

    is_copied = needs_copy(x, numerics.x) or _quantizes_rows(layer, numerics)
    per_token = row_bytes(hidden, numerics.x) if is_copied else 0
    per_route = row_bytes(intermediate, numerics.intermediate) + 20  # the routing and the plan
    if is_combined:
        per_route += hidden * numerics.outputs.itemsize
    if numerics.scaled == "row":
        per_route += intermediate * _unscaled_dtype(numerics).itemsize
    routes = len(x) * top_k
    return len(x) * per_token + routes * per_route + counts_bytes(routes, local) + 8 * local + _SPACING


def crowd_of(kernel: TiledKernel, work: Layer | Matmul) -> Crowd:
    if isinstance(work, Matmul):
        return _crowd(kernel, work.out.shape[0], work.weight.shape[0], False)
    return _crowd(kernel, work.x.shape[0] * top_k_of(work.routing), work.experts.total_experts, work.batch_invariant)


def _crowd(kernel: TiledKernel, rows: int, experts: int, batch_invariant: bool) -> Crowd:
    if rows <= kernel.FEW_ROWS * experts and not batch_invariant:
        return "few"
    return "some" if rows <= _MANY_ROWS * experts else "many"


def _numerics(kernel: TiledKernel, work: Layer | Matmul) -> Numerics:
    return kernel.numerics(work, crowd_of(kernel, work) == "few")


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
    return _Input(*empty_rows(work.x, numerics.terms), numerics.terms)


def _gemm(
    x: _Input, low: Rows, high: Rows, outputs: int, out: torch.Tensor, out_scale: torch.Tensor | None, fusion: Fusion
) -> Gemm:
    halves, inputs = (flat_matrix(low), flat_matrix(high)), low.weight.shape[1 if fusion.transposed else 2]
    return Gemm(
        x.rows, x.rows.stride(0), x.scale, x.factor, *halves, inputs, outputs, out, out_scale, gl.constexpr(fusion)
    )
