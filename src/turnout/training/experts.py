"""The layer step by step, and its gradients.

Only the pre-activations and LoRA's narrow rows are kept. The routing, the plan and the intermediate are made again.
"""

from collections.abc import Iterator

import torch

from .. import dispatch
from ..backends import Activating, ActivationGradients, Layer, Term
from ..calls import LayerCall, PlanCall, RouteCall, result_buffer
from ..device import Gpu
from ..routing import Gating, Routing, top_k_of
from ..schedule import Plan
from ..weights import Experts, Weight, gate_and_up, has_lora, projections
from .products import Gradients, Projection, Routes, padded_rank, working_dtype, working_input
from .routing import route_gradients


def keeps(call: LayerCall) -> bool:
    """For what only the fused kernels do, those run, and the backward pass recomputes."""
    fused_only = call.x_scale, call.max_scratch_bytes, call.experts.rounding
    return has_lora(call.experts) or (not call.batch_invariant and all([each is None for each in fused_only]))


def empty_kept(call: LayerCall) -> list[torch.Tensor]:
    """What `_Pass.forward` returns for the routed experts, and then for the shared one."""
    kept, dtype = [], working_dtype(call)
    for experts, top_k in (call.experts, top_k_of(call.routing)), (call.experts.shared, 1):
        if experts is not None:
            routes, weights = call.x.shape[0] * top_k, projections(experts)
            kept += [
                call.x.new_empty(routes, each.shape[1], dtype=_kept_dtype(experts, dtype)) for each in weights[:-1]
            ]
            kept += [call.x.new_empty(routes, padded_rank(each.lora), dtype=dtype) for each in weights if each.lora]
    return kept


def layer(call: LayerCall, gpu: Gpu | None, kept: list[torch.Tensor] | None = None) -> torch.Tensor:
    """Appends to `kept`, if that is given. With nothing to keep and no LoRA, the fused kernels run."""
    if kept is None and not has_lora(call.experts):
        return dispatch.layer(call, gpu)
    out = result_buffer(call)
    if len(out) == 0:
        if kept is not None:
            kept += empty_kept(call)
        return out
    routed, shared = _passes(call, gpu)
    work = dispatch.routed_layer(call, out, gpu)
    second = []
    if shared is not None:
        shared_work, work = dispatch.with_shared(work, None, out.device)
        second = shared.forward(shared_work)
    first = routed.forward(work)
    if kept is not None:
        kept += first + second
    return out


def layer_gradients(
    call: LayerCall, upstream: torch.Tensor, kept: list[torch.Tensor], found: Gradients, gpu: Gpu | None
) -> None:
    routed, shared = _passes(call, gpu)
    upstream, remaining = upstream.to(routed.x.dtype).contiguous(), iter(kept) if kept else None
    of_x, of_weights = routed.backward(remaining, upstream, found)
    if shared is not None:
        more, of_scale = shared.backward(remaining, upstream, found)
        if call.shared_scale is not None:
            found[call.shared_scale] = of_scale
        if of_x is not None and more is not None:
            of_x += more
    found[call.x] = of_x
    if isinstance(call.routing, Routing):
        found[call.routing.weights] = of_weights
    elif call.routing.logits in found or call.routing.expert_scale in found:
        route_gradients(RouteCall(call.routing, call.backend), routed.routing.expert_ids, of_weights, found, gpu)


def _kept_dtype(experts: Experts, dtype: torch.dtype) -> torch.dtype:
    """A clamp's derivative jumps at the limit, and rounding to 16 bits would put values on the wrong side of it."""
    return dtype if experts.activation.limit is None else torch.float32


def _passes(call: LayerCall, gpu: Gpu | None) -> tuple["_Pass", "_Pass | None"]:
    x, routing, experts = working_input(call), call.routing, call.experts
    if isinstance(routing, Gating):
        routing = dispatch.route(RouteCall(routing, call.backend), gpu)
    routed = _Pass(x, routing, experts, call.backend, gpu)
    if experts.shared is None:
        return routed, None
    weights = x.new_ones(len(x), dtype=torch.float32) if call.shared_scale is None else call.shared_scale
    everyone = Routing(x.new_zeros(len(x), 1, dtype=torch.int32), weights[:, None])
    return routed, _Pass(x, everyone, experts.shared, dispatch.shared_backend(call), gpu)


class _Pass:
    """Tokens on their way through the routed experts, or through the shared one."""

    def __init__(
        self, x: torch.Tensor, routing: Routing, experts: Experts, backend: str | None, gpu: Gpu | None
    ) -> None:
        plan = dispatch.plan(PlanCall(routing.expert_ids, experts.num_experts, experts.placement, backend), gpu)
        self.x, self.routing, self.experts, self.routes = x, routing, experts, Routes(plan, backend, gpu)
        self.weights = routing.weights.float().contiguous()
        *self.first, self.down = (Projection(weight, self.routes, x.dtype) for weight in projections(experts))
        self.adapted = [projection for projection in (*self.first, self.down) if projection.lora is not None]
        self.input = x
        if experts.weight_on == "input":
            self.input = (x[:, None] * self.weights[..., None]).to(x.dtype).flatten(0, 1)

    def forward(self, work: Layer) -> list[torch.Tensor]:
        """Writes `work.out`, and returns what `backward` takes."""
        preactivations = kept = self._preactivations()
        plan, dtype = self.routes.plan, torch.float32 if work.precision == "high" else self.x.dtype
        if self.experts.rounding == "deepseek_v4":
            preactivations, dtype = [each.bfloat16() for each in preactivations], torch.bfloat16
        step = self._activating(preactivations, weighted=self.experts.weight_on == "intermediate")
        self.routes.run("activate", step, None, plan)
        in_route_order = torch.arange(plan.rows.numel(), dtype=torch.int32, device=self.x.device).view_as(plan.rows)
        places = Plan(plan.offsets, plan.routes, in_route_order.where(plan.rows >= 0, plan.rows))
        self.routes.run("combine", self.down(step.out, dtype, work.precision), places, self.routing, work)
        return kept + [projection.low for projection in self.adapted]

    def backward(
        self, kept: Iterator[torch.Tensor] | None, upstream: torch.Tensor, found: Gradients
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Finds the parameters' gradients, and returns those of x, if it is wanted, and of the route weights."""
        of_preactivations, of_weights = self._through_down(self._restore(kept), upstream, found)
        terms = [projection.terms(each) for projection, each in zip(self.first, of_preactivations, strict=True)]
        of_x = None
        if self.x in found or self.experts.weight_on == "input":
            of_x = self.routes.input_gradient(*sum(terms, ())).unflatten(0, self.weights.shape)
            if self.experts.weight_on == "input":
                of_weights = self.routes.held((of_x.float() * self.x[:, None]).sum(2))
                of_x = of_x * self.routes.held(self.weights)[..., None]
            of_x = of_x.sum(1)  # which frees the routes' rows before the largest gradient is made
        for projection, its_terms in zip(self.first, terms, strict=True):
            projection.find_gradients(self.input, its_terms, found)
        return of_x if self.x in found else None, of_weights

    def _preactivations(self) -> list[torch.Tensor]:
        """Never from x rounded to FP8, which would put gradients several percent off."""
        return [projection(self.input, _kept_dtype(self.experts, self.x.dtype)) for projection in self.first]

    def _restore(self, kept: Iterator[torch.Tensor] | None) -> list[torch.Tensor]:
        if kept is None:
            return self._preactivations()
        preactivations = [next(kept) for _ in self.first]
        for projection in self.adapted:
            projection.low = next(kept)
        return preactivations

    def _through_down(
        self, preactivations: list[torch.Tensor], upstream: torch.Tensor, found: Gradients
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """A weight on the output commutes with all of `down` but its bias, so it is taken as one on the intermediate.

        Its gradient is then a sum over I, and the routes' outputs need not be kept or made again.
        """
        weight_on, bias = self.experts.weight_on, self.experts.down.bias
        terms = self.down.terms(upstream)
        step = self._activating(preactivations, weighted=weight_on != "input")
        results = [torch.empty_like(each, dtype=self.x.dtype) for each in preactivations]
        of_weights = torch.empty_like(self.weights)
        gradients = ActivationGradients(self.routes.input_gradient(*terms), *self._split(results), of_weights)
        self.routes.run("activate", step, gradients, self.routes.plan)
        del gradients
        self.down.find_gradients(step.out, terms, found, self.weights if weight_on == "output" else None)
        if weight_on == "output" and bias is not None:
            column = Weight(bias.to(upstream.dtype)[..., None])
            of_weights += self.routes.multiply(Term(upstream, column), dtype=torch.float32).view_as(of_weights)
        return results, of_weights

    def _activating(self, preactivations: list[torch.Tensor], weighted: bool) -> Activating:
        gate, up = self._split(preactivations)
        out = self.x.new_empty(up.shape)
        return Activating(gate, up, self.experts.activation, self.weights if weighted else None, out)

    def _split(self, results: list[torch.Tensor]) -> tuple[torch.Tensor | None, torch.Tensor]:
        """The gate's and up's columns, from a result for each weight."""
        (gate, up), size = gate_and_up(self.experts), self.experts.intermediate_size
        gate_columns = None if gate is None else results[0][:, gate.first :: gate.step][:, :size]
        return gate_columns, results[-1][:, up.first :: up.step][:, :size]
