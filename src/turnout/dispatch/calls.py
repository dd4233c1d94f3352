"""The arguments of each public operation as one value, which can be checked, run, traced or resized."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..formats.fp8_block import FP8
from ..routing import Gating, RouterWeights, Routing
from ..schedule import Plan
from ..unchecked import UncheckedExperts
from ..weights import Experts, Placement, Weight, projections


class LayerCall(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None
    routing: Routing | Gating
    experts: Experts
    shared_scale: torch.Tensor | None
    out: torch.Tensor | None
    out_dtype: torch.dtype | None
    precision: str
    batch_invariant: bool
    status: torch.Tensor | None
    max_scratch_bytes: int | None
    backend: str | None


class MatmulCall(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None
    weight: Weight
    routes: Plan | torch.Tensor | None
    ends: torch.Tensor | None
    route_weights: torch.Tensor | None
    out: torch.Tensor | None
    out_dtype: torch.dtype | None
    precision: str
    status: torch.Tensor | None
    backend: str | None


class RouteCall(NamedTuple):
    gating: Gating
    backend: str | None
    batch_invariant: bool = False


class LogitsCall(NamedTuple):
    x: torch.Tensor
    projection: RouterWeights  # with a weight, for the logits; or else with a shared gate, for that expert's scale
    batch_invariant: bool
    backend: str | None


class PlanCall(NamedTuple):
    expert_ids: torch.Tensor
    num_experts: int
    placement: Placement | None
    backend: str | None


Call = LayerCall | MatmulCall | RouteCall | LogitsCall | PlanCall


def built(call: Any) -> Any:
    """With `Experts` in place of unchecked ones."""
    experts = getattr(call, "experts", None)
    return call._replace(experts=experts.build()) if isinstance(experts, UncheckedExperts) else call


def without_idle_shared(call: Any) -> Any:
    """Every share of a layer holds the shared expert, and only one adds it."""
    if not isinstance(call, LayerCall):
        return call
    experts = call.experts
    if experts.shared is None or experts.placement is None or experts.placement.adds_shared:
        return call
    if isinstance(gating := call.routing, Gating) and gating.projection is not None:
        call = call._replace(routing=gating._replace(projection=gating.projection._replace(shared_gate=None)))
    return call._replace(experts=replace(experts, shared=None), shared_scale=None)


def projection_of(call: LayerCall) -> RouterWeights | None:
    return call.routing.projection if isinstance(call.routing, Gating) else None


def with_logits(call: LayerCall, project: Callable[[LogitsCall], torch.Tensor]) -> LayerCall:
    """The same layer on ready logits, and with its shared expert's scale."""
    gating = call.routing
    if not isinstance(gating, Gating) or gating.projection is None:
        return call
    weight, bias, gate = gating.projection
    step = LogitsCall(gating.logits, RouterWeights(weight, bias), call.batch_invariant, call.backend)
    call = call._replace(routing=gating._replace(logits=project(step), projection=None))
    if gate is None:
        return call
    return call._replace(shared_scale=project(step._replace(projection=RouterWeights(None, None, gate))))


def empty_logits(call: LogitsCall) -> torch.Tensor:
    weight = call.projection.weight
    return call.x.new_empty((call.x.shape[0], *(() if weight is None else weight.shape[:1])), dtype=torch.float32)


def result_shape(call: LayerCall | MatmulCall) -> tuple[int, ...]:
    if isinstance(call, LayerCall):
        return call.x.shape
    ids = call.routes.rows if isinstance(call.routes, Plan) else call.routes
    return call.x.shape[0] if ids is None else ids.numel(), call.weight.shape[1]


def result_dtype(call: LayerCall | MatmulCall) -> torch.dtype:
    if call.out is not None:
        return call.out.dtype
    return working_dtype(call) if call.out_dtype is None else call.out_dtype


def working_dtype(call: LayerCall | MatmulCall) -> torch.dtype:
    """That of x, unless x is FP8."""
    if call.x.dtype != FP8:
        return call.x.dtype
    weight = call.experts.down if isinstance(call, LayerCall) else call.weight
    return torch.bfloat16 if weight.is_quantized else weight.data.dtype


def result_buffer(call: LayerCall | MatmulCall) -> torch.Tensor:
    if call.out is not None:
        return call.out
    return call.x.new_empty(result_shape(call), dtype=result_dtype(call))


def inputs(call: Call) -> list[torch.Tensor]:
    """Every tensor that the call reads."""
    found: list[torch.Tensor | None]
    if isinstance(call, LayerCall):
        found = [call.x, call.x_scale, call.shared_scale, *_of_routing(call.routing), *call.experts.tensors()]
    elif isinstance(call, MatmulCall):
        plan = call.routes
        found = [call.x, call.x_scale, *call.weight.tensors().values(), call.ends, call.route_weights]
        found += (plan.offsets, plan.routes, plan.rows) if isinstance(plan, Plan) else (plan,)
    elif isinstance(call, RouteCall):
        found = [*_of_routing(call.gating)]
    elif isinstance(call, LogitsCall):
        found = [call.x, *call.projection]
    else:
        found = [call.expert_ids, None if call.placement is None else call.placement.map]
    return [tensor for tensor in found if tensor is not None]


def trained_inputs(call: Call, wanted: Collection[torch.Tensor]) -> tuple[bool, ...] | None:
    """For each input, whether it is one of the `wanted` that have a gradient. None if none is."""
    frozen: list[torch.Tensor | None] = []
    if isinstance(call, LayerCall | MatmulCall):
        frozen += call.x_scale, None if call.x_scale is None else call.x
        sets = filter(None, (call.experts, call.experts.shared)) if isinstance(call, LayerCall) else ()
        weights = [each for experts in sets for each in projections(experts)] or [call.weight]  # type: ignore[union-attr]
        frozen += [part for weight in weights if weight.is_quantized for part in weight.parts.tensors().values()]
    chosen = {*map(id, wanted)} - {*map(id, frozen)}
    trained = tuple([id(tensor) in chosen and tensor.is_floating_point() for tensor in inputs(call)])
    has_gradients = not isinstance(call, LayerCall) or call.experts.activation_table is None
    return trained if any(trained) and has_gradients else None


def _of_routing(routing: Routing | Gating) -> tuple[torch.Tensor | None, ...]:
    if isinstance(routing, Routing):
        return routing.expert_ids, routing.weights
    return routing.logits, routing.choice_bias, routing.expert_ids, routing.expert_scale, *(routing.projection or ())
