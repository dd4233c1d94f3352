"""The whole layer. Values stay in fp32 from the input to the output, except under DeepSeek-V4's rounding."""

import torch

from ...routing import Gating, Routing, top_k_of
from ...schedule import Plan
from ...weights import Experts, Rows, Weight, gate_and_up
from .. import Layer
from .activations import activate
from .matmul import Linear, busy_experts, flag_invalid, input_values, linear
from .routing import route, route_by_token
from .sorting import plan


def forward(layer: Layer) -> None:
    experts, routing = layer.experts, _routing(layer)
    tokens, top_k = routing.expert_ids.shape
    order = plan(routing.expert_ids, experts.num_experts, experts.placement, layer.gpu)
    x, weights = input_values(layer.x, layer.x_scale), routing.weights.float().reshape(-1, 1)

    results = x.new_zeros(tokens * top_k, experts.hidden_size)
    for index, routes in busy_experts(order.offsets.tolist(), order.routes):
        expert = _Expert(experts, index)
        # A BLAS sums in an order that depends on the number of rows.
        for batch in routes.split(1) if layer.batch_invariant else (routes,):
            gate, up = expert.preactivations(x[batch // top_k], weights[batch])
            results[batch] = expert.finish(gate, up, weights[batch])
            if layer.kept is not None:
                layer.kept[batch] = (up if gate is None else torch.cat((gate, up), 1)).to(layer.kept.dtype)
        del expert  # before the next one is dequantised
    add_up(results, order, routing, layer)


def add_up(results: torch.Tensor, order: Plan, routing: Routing, layer: Layer) -> None:
    """Writes `layer.out` from each route's finished result, in fp32."""
    if layer.status is not None:
        flag_invalid(results, order, layer.status)

    results = results.view(*order.rows.shape, -1)
    if layer.experts.rounding == "deepseek_v4":
        results = results.take_along_dim(routing.expert_ids.long().argsort(dim=1, stable=True)[..., None], 1)
    total = torch.zeros_like(results[:, 0])
    for result in results.unbind(1):
        total += result
    layer.out.copy_(total if layer.addend is None else total + layer.addend)


def scratch_bytes(layer: Layer) -> int:
    experts, top_k = layer.experts, top_k_of(layer.routing)
    hidden, intermediate = experts.hidden_size, experts.intermediate_size
    # In fp32 words. At worst one expert has every route, and decoding its weights takes several copies of them.
    per_route = 5 * hidden + 8 * intermediate + 32
    per_token = top_k * per_route + 3 * hidden + 16 * experts.total_experts
    return 4 * (len(layer.x) * per_token + 16 * hidden * intermediate + 8 * experts.num_experts)


def _routing(layer: Layer) -> Routing:
    gating = layer.routing
    if not isinstance(gating, Gating):
        return gating
    return (route_by_token if layer.batch_invariant else route)(gating, layer.gpu)


class _Expert:
    def __init__(self, experts: Experts, index: int) -> None:
        self.experts = experts
        self.own = None if experts.activation_table is None else experts.activation_table[index]
        gate, up = gate_and_up(experts)
        decoded = {weight: linear(weight, index) for weight in {(gate or up).weight, up.weight}}
        self.gate = None if gate is None else self._select(gate, decoded)
        self.up = self._select(up, decoded)
        self.down = linear(experts.down, index)

    def preactivations(self, x: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        if self.experts.weight_on == "input":
            x = x * weights
        return None if self.gate is None else self._round(self.gate(x)), self._round(self.up(x))

    def finish(self, gate: torch.Tensor | None, up: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        weight_on = self.experts.weight_on
        hidden = activate(gate, up, self.experts.activation, self.own)
        if weight_on == "intermediate":
            hidden = hidden * weights
        result = self._round(self.down(self._round(hidden)))
        return result * weights if weight_on == "output" else result

    def _select(self, rows: Rows, decoded: dict[Weight, Linear]) -> Linear:
        matrix, bias = decoded[rows.weight]
        span = slice(rows.first, rows.first + rows.step * self.experts.intermediate_size, rows.step)
        return Linear(matrix[span], None if bias is None else bias[span])

    def _round(self, values: torch.Tensor) -> torch.Tensor:
        return values.bfloat16().float() if self.experts.rounding == "deepseek_v4" else values
