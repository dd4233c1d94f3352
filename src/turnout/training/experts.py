"""The forward pass of training and of LoRA, and its gradients.

Only the pre-activations and LoRA's narrow rows are kept. The routing, the plan and the intermediate are made again.
"""

from collections.abc import Iterator

import torch

from ..backends import Term
from ..device import Gpu
from ..dispatch import execute
from ..dispatch.calls import LayerCall, RouteCall, result_buffer, with_logits, working_dtype
from ..formats import FORMATS
from ..routing import Gating, Routing, top_k_of
from ..weights import Experts, Weight, experts_in_stored_order, has_lora, projections
from .projection import (
    Gradients,
    PlannedOps,
    Target,
    held,
    note_bias_gradient,
    note_gradients,
    padded_lora,
    padded_rank,
    wanted_of,
    working_input,
)
from .routing import route_gradients
from .stages import Stages, intermediate_dtype, kept_dtype


def keeps(call: LayerCall) -> bool:
    """For what only the fused kernels do, those run, and the backward pass recomputes."""
    fused_only = call.x_scale, call.max_scratch_bytes, call.experts.rounding, call.experts.activation_table
    return has_lora(call.experts) or (not call.batch_invariant and all([each is None for each in fused_only]))


def _is_fused(call: LayerCall) -> bool:
    """Whether the kernels of inference can keep the pre-activations. Otherwise the layer runs step by step.

    They cannot add LoRA. Nor do they leave x and the weights unrounded where the gradients need that.
    """
    if has_lora(call.experts):
        return False
    return not any([_rounds_operands(each, call.precision) for each, _ in _sets(call)])


def _rounds_operands(experts: Experts, precision: str) -> bool:
    down = experts.down
    return precision in FORMATS[down.format].FP8_PRECISIONS or (down.is_quantized and experts.activation.has_a_kink)


def _sets(call: LayerCall) -> list[tuple[Experts, int]]:
    """The routed experts, and then the shared one, with the routes that a token has to them."""
    routed, shared = (call.experts, top_k_of(call.routing)), call.experts.shared
    return [routed] if shared is None else [routed, (shared, 1)]


def empty_kept(call: LayerCall) -> list[torch.Tensor]:
    """For each set of experts: its pre-activations, and then its LoRAs' narrow rows."""
    kept, dtype, is_fused = [], working_dtype(call), _is_fused(call)
    for experts, top_k in _sets(call):
        routes, weights, dtypes = call.x.shape[0] * top_k, projections(experts), _input_dtypes(call, experts)
        widths, stored = [each.shape[1] for each in weights[:-1]], kept_dtype(experts, dtype, dtypes[-1], is_fused)
        kept += [call.x.new_empty(routes, width, dtype=stored) for width in ([sum(widths)] if is_fused else widths)]
        for weight, its_dtype in zip(weights, dtypes, strict=True):
            kept += [call.x.new_empty(routes, padded_rank(weight.lora), dtype=its_dtype)] if weight.lora else []
    return kept


def _input_dtypes(call: LayerCall, experts: Experts) -> list[torch.dtype]:
    """One for each projection."""
    dtype, in_pytorch = working_dtype(call), call.backend == "torch" or (call.backend is None and call.x.is_cpu)
    return [dtype] * (len(projections(experts)) - 1) + [intermediate_dtype(experts, dtype, call.precision, in_pytorch)]


def layer(call: LayerCall, gpu: Gpu | None, kept: list[torch.Tensor] | None = None) -> torch.Tensor:
    """Appends to `kept`, if that is given."""
    if kept is None and not has_lora(call.experts):
        return execute.layer(call, gpu)
    if kept is not None and _is_fused(call):
        kept += empty_kept(call)
        return execute.layer(call, gpu, *kept)
    call = with_logits(call, lambda step: execute.logits(step, gpu))
    call = call._replace(experts=experts_in_stored_order(call.experts))
    out = result_buffer(call)
    if out.shape[0] == 0:
        if kept is not None:
            kept += empty_kept(call)
        return out
    routed, shared = _stages(call, working_input(call), gpu)
    addend, second = None, []
    if shared is not None:
        addend = out.new_empty(out.shape, dtype=execute.addend_dtype(call.experts))
        second = _forward(shared, addend, call.precision, None, None)
    first = _forward(routed, out, call.precision, call.status, addend)
    if kept is not None:
        kept += first + second
    return out


def layer_gradients(
    call: LayerCall, upstream: torch.Tensor, kept: list[torch.Tensor], found: Gradients, gpu: Gpu | None
) -> None:
    if call.experts.activation_table is not None:
        raise NotImplementedError("Gradients are not built for experts with an activation_table")
    x = working_input(call)
    routed, shared = _stages(call, x, gpu)
    remaining = iter(kept) if kept else None
    of_x, of_weights = _backward(routed, x, remaining, upstream, found)
    if shared is not None:
        more, of_scale = _backward(shared, x, remaining, upstream, found)
        if call.shared_scale is not None:
            found[call.shared_scale] = of_scale
        if of_x is not None and more is not None:
            of_x += more
    found[call.x] = of_x
    if isinstance(call.routing, Routing):
        found[call.routing.weights] = of_weights
    elif call.routing.logits in found or call.routing.expert_scale in found:
        route_gradients(RouteCall(call.routing, call.backend), routed.routing.expert_ids, of_weights, found, gpu)


def _stages(call: LayerCall, x: torch.Tensor, gpu: Gpu | None) -> tuple[Stages, Stages | None]:
    routing, experts = call.routing, call.experts
    if isinstance(routing, Gating):
        routing = execute.route(RouteCall(routing, call.backend), gpu)
    routed = _stages_of(call, x, routing.expert_ids, routing.weights, experts, Target(call.backend, gpu))
    if experts.shared is None:
        return routed, None
    ids = x.new_zeros(len(x), 1, dtype=torch.int32)
    weights = x.new_ones(len(x), dtype=torch.float32) if call.shared_scale is None else call.shared_scale
    return routed, _stages_of(
        call, x, ids, weights[:, None], experts.shared, Target(execute.shared_backend(call.backend), gpu)
    )


def _stages_of(
    call: LayerCall, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: Experts, target: Target
) -> Stages:
    if experts.weight_on == "input":
        x = (x[:, None] * weights.float()[..., None]).to(x.dtype).flatten(0, 1)
    dtypes = _input_dtypes(call, experts)
    loras = tuple(map(padded_lora, projections(experts), dtypes))
    return Stages(x, Routing(ids, weights.contiguous()), experts, loras, dtypes[-1], target, _is_fused(call))


def _forward(
    work: Stages, out: torch.Tensor, precision: str, status: torch.Tensor | None, addend: torch.Tensor | None
) -> list[torch.Tensor]:
    preactivations, lows = work.target.replay(Stages.forward, work, out, precision, status, addend)
    return [*preactivations, *(low for low in lows if low is not None)]


def _backward(
    work: Stages, x: torch.Tensor, kept: Iterator[torch.Tensor] | None, upstream: torch.Tensor, found: Gradients
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Finds the parameters' gradients, and returns those of x, if it is wanted, and of the route weights."""
    weight_on, weights, replay = work.experts.weight_on, work.routing.weights, work.target.replay
    *first, down = projections(work.experts)
    upstream = upstream.to(work.intermediate).contiguous()
    preactivations = None if kept is None else tuple([next(kept) for _ in range(1 if work.is_fused else len(first))])
    *lows, low = [None if kept is None or padded is None else next(kept) for padded in work.loras]
    if low is not None and weight_on == "output":
        low = torch.mul(low, weights.view(-1, 1), out=torch.empty_like(low))

    wanted = wanted_of(down, found)
    plan, upstreams, of_weights, gradients = replay(Stages.through_down, work, preactivations, low, upstream, wanted)
    routes = PlannedOps(plan, work.target)
    note_gradients(down, gradients, found)
    note_bias_gradient(down, routes, upstream, found, weights if weight_on == "output" else None)
    if weight_on == "output" and down.bias is not None:
        column = Weight(down.bias.to(upstream.dtype)[..., None])
        replay(PlannedOps.multiply_into, routes, of_weights.view(-1, 1), Term(upstream, column))

    of_x, of_lows = replay(Stages.to_input, work, plan, upstreams, x in found or weight_on == "input")
    if of_x is not None and weight_on == "input":
        of_x = of_x.unflatten(0, weights.shape).float()
        of_weights = held((of_x * x[:, None]).sum(2), plan)
        of_x = (of_x * held(weights, plan)[..., None]).sum(1).to(x.dtype)

    each_wanted = tuple([wanted_of(weight, found) for weight in first])
    each_found = replay(Stages.to_gate_and_up, work, plan, each_wanted, tuple(lows), upstreams, of_lows)
    for weight, gradients, its_upstream in zip(first, each_found, upstreams, strict=True):
        note_gradients(weight, gradients, found)
        note_bias_gradient(weight, routes, its_upstream, found)
    return of_x if x in found else None, of_weights
