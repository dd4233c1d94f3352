"""Turns a checked call into work for backends: the shared expert, chunks of tokens, and batches with no tokens."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..backends import Layer, Matmul
from ..device import Gpu
from ..errors import bad_value
from ..routing import Gating, Routing
from ..schedule import Plan
from ..weights import Experts, has_lora
from .calls import (
    Call,
    LayerCall,
    LogitsCall,
    MatmulCall,
    PlanCall,
    RouteCall,
    empty_logits,
    inputs,
    projection_of,
    result_buffer,
)
from .selection import GLUON, backend, choose, refusal, sorter

# Chunks start at multiples of this, so that their tensors are aligned as the whole ones are and need the same kernels.
CHUNK_STEP = 16


def layer(
    call: LayerCall, gpu: Gpu | None, kept: torch.Tensor | None = None, shared_kept: torch.Tensor | None = None
) -> torch.Tensor:
    """The last two are `Layer.kept` of the routed experts and of the shared one. Chunks keep nothing."""
    out = result_buffer(call)
    if out.shape[0] == 0:
        return out
    whole = routed_layer(call, out, gpu)
    if call.max_scratch_bytes is None:
        _start(_forward, whole._replace(kept=kept), call.backend, call.shared_scale, shared_kept)
        return out
    for rows in chunks(call, whole):
        _start(_forward, slice_layer(whole, rows), call.backend, _rows(call.shared_scale, rows), None)
    return out


def grouped_mm(call: MatmulCall, gpu: Gpu | None) -> torch.Tensor:
    out = result_buffer(call)
    if out.shape[0] == 0:
        return out
    routes = call.routes
    if isinstance(routes, torch.Tensor):
        routes = plan(PlanCall(routes, call.weight.shape[0], None, call.backend), gpu)
    ends = None if call.ends is None else call.ends.contiguous()
    weights = None if call.route_weights is None else call.route_weights.contiguous().view(-1)
    matmul = Matmul(call.x, call.x_scale, call.weight, routes, ends, weights, out, gpu, call.precision, call.status)
    _start(_choose_and_multiply, matmul, call.backend)
    return out


def route(call: RouteCall, gpu: Gpu | None) -> Routing:
    logits, top_k = call.gating.logits, call.gating.router.top_k
    if logits.shape[0] == 0:
        return Routing(logits.new_empty(0, top_k, dtype=torch.int32), logits.new_empty(0, top_k, dtype=torch.float32))
    kernels = sorter(call.backend, gpu)
    is_by_token = call.batch_invariant and kernels is backend("torch")  # the routing kernel is invariant anyway
    return kernels.replay(kernels.route_by_token if is_by_token else kernels.route, call.gating, gpu)


def logits(call: LogitsCall, gpu: Gpu | None) -> torch.Tensor:
    if call.x.shape[0] == 0:
        return empty_logits(call)
    kernels = sorter(call.backend, gpu)
    return kernels.replay(kernels.logits, call.x, call.projection, call.batch_invariant, gpu)


def plan(call: PlanCall, gpu: Gpu | None) -> Plan:
    ids = call.expert_ids
    if ids.shape[0] == 0:
        return Plan(*(ids.new_zeros(shape, dtype=torch.int32) for shape in (call.num_experts + 1, 0, ids.shape)))
    kernels = sorter(call.backend, gpu)
    return kernels.replay(kernels.plan, ids, call.num_experts, call.placement, gpu)


def routed_layer(call: LayerCall, out: torch.Tensor, gpu: Gpu | None) -> Layer:
    x, x_scale, routing, experts = call[:4]
    return Layer(x, x_scale, routing, experts, out, gpu, call.precision, call.batch_invariant, call.status)


def with_shared(routed: Layer, scale: torch.Tensor | None) -> tuple[Layer, Layer]:
    """The shared expert as a layer of its own, and `routed` with that layer's result as its addend.

    The ids and, without a `scale`, the weights of the first are still to be filled in.
    """
    experts, x = routed.experts, routed.x
    assert experts.shared is not None
    addend = x.new_empty(x.shape, dtype=addend_dtype(experts))
    ids = x.new_empty(x.shape[0], 1, dtype=torch.int32)
    weights = x.new_empty(x.shape[0], 1, dtype=torch.float32) if scale is None else scale[:, None]
    shared = routed._replace(routing=Routing(ids, weights), experts=experts.shared, out=addend, status=None)
    return shared, routed._replace(addend=addend)


def addend_dtype(experts: Experts) -> torch.dtype:
    return torch.bfloat16 if experts.rounding == "deepseek_v4" else torch.float32


def shared_backend(wanted: str | None) -> str | None:
    """Asking for a Gluon backend binds the routed experts only, as the shared one may have a shape it declines."""
    return None if wanted in GLUON else wanted


def shared_place(routed: Layer, wanted: str | None) -> str:
    """Where the shared expert runs; see `Backend.takes_shared`. A pass that keeps its pre-activations is its own."""
    name = choose(routed, wanted)
    takes = getattr(backend(name), "takes_shared", None)
    if takes is None or routed.kept is not None:
        return "before"
    return (refusal(name, routed.shared_alone()) is None and takes(routed)) or "before"


def taking_shared(routed: Layer, wanted: str | None, scale: torch.Tensor | None) -> Layer:
    """With `runs_shared`, if its backend can."""
    taking = routed._replace(runs_shared=True, shared_scale=scale)
    return routed if routed.experts.shared is None or shared_place(taking, wanted) == "before" else taking


def _forward(
    routed: Layer, wanted: str | None, shared_scale: torch.Tensor | None, shared_kept: torch.Tensor | None
) -> None:
    name, gating = choose(routed, wanted), routed.routing
    if isinstance(gating, Gating) and gating.projection is not None:
        project = sorter(wanted, routed.gpu).project
        shares, gated = project(gating.logits, gating.projection, routed.batch_invariant, routed.gpu)
        routed = routed._replace(routing=gating._replace(logits=shares, projection=None))
        shared_scale = shared_scale if gated is None else gated
    routed = taking_shared(routed, wanted, shared_scale)
    if routed.experts.shared is not None and not routed.runs_shared:
        shared, routed = with_shared(routed, shared_scale)
        first = choose(shared, shared_backend(wanted))
        sorter(wanted, routed.gpu).fill_shared_routing(shared.routing, shared_scale is None)
        backend(first).forward(shared._replace(kept=shared_kept))
    backend(name).forward(routed)


def _choose_and_multiply(work: Matmul, wanted: str | None) -> None:
    backend(choose(work, wanted)).grouped_mm(work)


def _start(run: Callable[..., None], work: Layer | Matmul, wanted: str | None, *more: Any) -> None:
    backend("torch" if work.gpu is None or wanted == "torch" else "triton").replay(run, work, wanted, *more)


def is_one_script(call: Call) -> bool:
    """Whether all that the call does on a GPU is to allocate, view and launch."""
    if call.backend == "torch" or 0 in inputs(call)[0].shape:
        return False
    if isinstance(call, LayerCall):
        return call.max_scratch_bytes is None and not has_lora(call.experts)
    if isinstance(call, MatmulCall):
        vectors = [each for each in (call.ends, call.route_weights) if each is not None]
        return call.weight.lora is None and all([each.is_contiguous() for each in vectors])
    return True


def scratch_bytes(call: LayerCall, routed: Layer) -> int:
    """The most that one pass over `routed`, its shared expert included, holds at a time."""
    routed = taking_shared(routed, call.backend, shared_scale_like(call))
    own = backend(choose(routed, call.backend)).scratch_bytes(routed)
    if projection_of(call) is not None:
        sizes = len(routed.x), routed.experts.total_experts, routed.experts.hidden_size
        own += sorter(call.backend, routed.gpu).projection_bytes(*sizes)
    if routed.experts.shared is None or routed.runs_shared:
        return own
    shared = with_shared(routed._replace(x=_on_meta(routed.x)), None)[0]
    kept = shared.out.nbytes + 8 * len(shared.out) + 3 * 256  # the addend, and an id and a weight for each token
    shared = shared._replace(x=routed.x)
    return own + kept + backend(choose(shared, shared_backend(call.backend))).scratch_bytes(shared)


def shared_scale_like(call: LayerCall) -> torch.Tensor | None:
    """Something in its place, if the call has one or will compute it."""
    weights = projection_of(call)
    return call.shared_scale if weights is None or weights.shared_gate is None else weights.shared_gate


def _on_meta(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def chunks(call: LayerCall, whole: Layer) -> list[slice]:
    """Runs of tokens that each stay within `max_scratch_bytes`. All are found before the first is run."""
    return list(_chunks(call, whole, 0))


def _chunks(call: LayerCall, whole: Layer, start: int) -> Iterator[slice]:
    def need(tokens: int) -> int:
        try:
            return scratch_bytes(call, slice_layer(whole, slice(tokens)))
        except ValueError:  # a backend that declines this many tokens may take fewer
            if tokens <= CHUNK_STEP:
                raise
            return sys.maxsize

    cap, end = call.max_scratch_bytes, len(whole.x)
    if cap is None or need(end - start) <= cap:
        yield slice(start, end)
        return
    smallest = min(CHUNK_STEP, end - start)
    if need(smallest) > cap:
        raise bad_value("max_scratch_bytes", f"at least {need(smallest)}, which {smallest} tokens need", cap)
    size = CHUNK_STEP * bisect_right(range(CHUNK_STEP, end - start, CHUNK_STEP), cap, lo=1, key=need)
    while start + size <= end:
        yield slice(start, start + size)
        start += size
    if start < end:  # fewer tokens may take other kernels, which need not take less memory
        yield from _chunks(call, whole, start)


def slice_layer(whole: Layer, rows: slice) -> Layer:
    routing = whole.routing
    if isinstance(routing, Gating):
        routing = routing._replace(logits=routing.logits[rows], expert_ids=_rows(routing.expert_ids, rows))
    else:
        routing = Routing(routing.expert_ids[rows], routing.weights[rows])
    return whole._replace(x=whole.x[rows], x_scale=_rows(whole.x_scale, rows), routing=routing, out=whole.out[rows])


def _rows(tensor: torch.Tensor | None, rows: slice) -> torch.Tensor | None:
    return None if tensor is None else tensor[rows]
