"""Tokens on their way through one set of experts, and back, in four stretches.

Each stretch only allocates, views and launches, so the host replays it as one script. Its scratch is held until it
ends, which is why the backward pass takes three.
"""

from typing import NamedTuple

import torch

from ..backends import Activating, ActivationGradients, Layer
from ..dispatch import execute
from ..dispatch.calls import PlanCall
from ..routing import Routing
from ..schedule import Plan
from ..weights import Experts, gate_and_up, projections
from .projection import PaddedLora, PerMatrix, PlannedOps, Projection, Target

Tensors = tuple[torch.Tensor, ...]
Lows = tuple[torch.Tensor | None, ...]  # one for each projection


def intermediate_dtype(experts: Experts, dtype: torch.dtype, precision: str, in_pytorch: bool) -> torch.dtype:
    """What `down` works in. It is wider than fp16 wherever inference would not overflow that."""
    if dtype != torch.float16:
        return dtype
    if experts.down.is_quantized and not in_pytorch:
        return torch.bfloat16
    return torch.float32 if in_pytorch or precision == "high" else dtype


def kept_dtype(experts: Experts, dtype: torch.dtype, intermediate: torch.dtype, is_fused: bool) -> torch.dtype:
    """fp32 where rounding to 16 bits would cross a jump in the activation's derivative, or not average out over a row.

    A forward pass that is not fused activates the kept values, so they must then meet the output's tighter bound too.
    """
    activation, (_, hidden, inner) = experts.activation, experts.down.shape
    spoils_gradients = activation.has_a_kink or inner < 128
    spoils_output = not is_fused and (min(hidden, inner) < 256 or activation.name == "relu2")  # a square doubles errors
    return torch.float32 if spoils_gradients or spoils_output or intermediate != dtype else dtype


class Stages(NamedTuple):
    x: torch.Tensor  # with weight_on="input", a row for each route, already weighted
    routing: Routing  # its weights are contiguous
    experts: Experts
    loras: tuple[PaddedLora | None, ...]
    intermediate: torch.dtype
    target: Target
    is_fused: bool  # the forward pass did not run here, and kept its pre-activations as `Layer.kept` has them

    def forward(
        self, out: torch.Tensor, precision: str, status: torch.Tensor | None, addend: torch.Tensor | None
    ) -> tuple[Tensors, Lows]:
        """Writes `out`, and returns the pre-activations and each LoRA's narrow rows."""
        experts, steps, plan = self.experts, self.target.steps, self._plan()
        *first, down = self._projections(plan)
        preactivations, lows = self._preactivations(first)
        rounds = experts.rounding == "deepseek_v4"
        step = self._activating(*self._split(preactivations), experts.weight_on == "intermediate")
        steps.activate(step._replace(round_to_bf16=rounds), None, plan)
        dtype = torch.bfloat16 if rounds else torch.float32 if precision == "high" else self._outputs_dtype(out)
        parts, low = down.forward(step.out, dtype, precision)
        layer = Layer(self.x, None, self.routing, experts, out, self.target.gpu, status=status, addend=addend)
        steps.combine(parts, plan, self.routing, layer)
        return preactivations, (*lows, low)

    def through_down(
        self, preactivations: Tensors | None, low: torch.Tensor | None, upstream: torch.Tensor, wanted: PerMatrix
    ) -> tuple[Plan, Tensors, torch.Tensor, PerMatrix]:
        """The plan, and the gradients of the pre-activations, of the route weights and of `down`.

        A weight on the output commutes with all of `down` but its bias, so it is taken as one on the intermediate.
        Its gradient is then a sum over I, and the routes' outputs need not be kept or made again.
        """
        plan = self._plan()
        *first, down = self._projections(plan)
        if preactivations and self.is_fused:
            size, both = self.experts.intermediate_size, preactivations[0]
            gate, up = None if both.shape[1] == size else both[:, :size], both[:, -size:]
        else:
            gate, up = self._split(preactivations or self._preactivations(first)[0])
        of_low = down.low_gradient(upstream)
        step = self._activating(gate, up, self.experts.weight_on != "input")
        results = tuple(self.x.new_empty(plan.rows.numel(), each.weight.shape[1]) for each in first)
        of_weights = self.x.new_empty(plan.rows.shape, dtype=torch.float32)
        gradients = ActivationGradients(*self._split(results), of_weights)
        down.routes.through_activation(down.terms(upstream, of_low), step, gradients)
        return plan, results, of_weights, down.gradients(wanted, step.out, low, upstream, of_low)

    def to_input(self, plan: Plan, upstreams: Tensors, wanted: bool) -> tuple[torch.Tensor | None, Lows]:
        """The gradients of `x`, if that is wanted, and of the narrow rows before the activation."""
        first = self._projections(plan)[:-1]
        of_lows = tuple(each.low_gradient(upstream) for each, upstream in zip(first, upstreams, strict=True))
        if not wanted:
            return None, of_lows
        terms = sum(map(Projection.terms, first, upstreams, of_lows), ())
        parts = first[0].routes.multiply(*terms)
        x_is_by_route = self.experts.weight_on == "input" or plan.rows.shape[1] == 1
        return parts if x_is_by_route else first[0].routes.sum_by_token(parts), of_lows

    def to_gate_and_up(
        self, plan: Plan, wanted: tuple[PerMatrix, ...], lows: Lows, upstreams: Tensors, of_lows: Lows
    ) -> tuple[PerMatrix, ...]:
        first = self._projections(plan)[:-1]
        return tuple(map(Projection.gradients, first, wanted, [self.x] * len(first), lows, upstreams, of_lows))

    def _outputs_dtype(self, out: torch.Tensor) -> torch.dtype:
        return out.dtype if self.intermediate == torch.float16 else self.intermediate

    def _plan(self) -> Plan:
        experts, (backend, gpu) = self.experts, self.target
        return execute.plan(PlanCall(self.routing.expert_ids, experts.num_experts, experts.placement, backend), gpu)

    def _projections(self, plan: Plan) -> list[Projection]:
        pairs = zip(projections(self.experts), self.loras, strict=True)
        return [Projection(weight, padded, PlannedOps(plan, self.target)) for weight, padded in pairs]

    def _preactivations(self, first: list[Projection]) -> tuple[Tensors, Lows]:
        """Never from x rounded to FP8, which would put gradients several percent off."""
        dtype = kept_dtype(self.experts, self.x.dtype, self.intermediate, self.is_fused)
        results = [each.forward(self.x, dtype, exact_weights=self.experts.activation.has_a_kink) for each in first]
        return tuple(result for result, _ in results), tuple(low for _, low in results)

    def _activating(self, gate: torch.Tensor | None, up: torch.Tensor, weighted: bool) -> Activating:
        weights = self.routing.weights if weighted else None
        return Activating(
            gate, up, self.experts.activation, weights, self.x.new_empty(up.shape, dtype=self.intermediate)
        )

    def _split(self, results: Tensors) -> tuple[torch.Tensor | None, torch.Tensor]:
        """The gate's and up's columns, from a result for each weight."""
        (gate, up), size = gate_and_up(self.experts), self.experts.intermediate_size
        gate_columns = None if gate is None else results[0][:, gate.first :: gate.step][:, :size]
        return gate_columns, results[-1][:, up.first :: up.step][:, :size]
