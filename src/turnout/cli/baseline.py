"""The layer as it is usually written in plain PyTorch: a loop over the chosen experts, on 16-bit weights."""

import torch
import torch.nn.functional as F

from ..backends.torch.activations import activate
from ..backends.torch.matmul import input_values
from ..backends.torch.routing import route
from ..convert.quantization import quantize
from ..formats import DENSE
from ..routing import Gating
from ..weights import Experts, Weight, gate_and_up
from .workload import Batch


class Baseline:
    """Quantised weights are expanded once, here, and that is not timed."""

    def __init__(self, experts: Experts) -> None:
        self._experts = experts
        self._gate, self._up = gate_and_up(experts)
        weights = {rows.weight for rows in (self._gate, self._up) if rows} | {experts.down}
        self._dense = {weight: quantize(weight, DENSE) for weight in weights}
        self._shared = experts.shared and Baseline(experts.shared)

    def __call__(self, batch: Batch) -> torch.Tensor:
        x = batch["x"]
        if "x_scale" in batch:
            x = input_values(x, batch["x_scale"]).bfloat16()
        routing = route(Gating(**{name: batch[name] for name in Gating._fields if name in batch}), None)
        ids, weights, out = routing.expert_ids, routing.weights.to(x.dtype), torch.zeros_like(x)
        for expert in ids[ids < self._experts.num_experts].unique().tolist():
            tokens, slots = torch.where(ids == expert)
            rows, weight = x[tokens], weights[tokens, slots, None]
            if self._experts.weight_on == "input":
                out.index_add_(0, tokens, self._expert(rows * weight, expert))
            else:
                out.index_add_(0, tokens, self._expert(rows, expert) * weight)
        if self._shared:
            shared = self._shared._expert(x, 0)
            out += shared * batch["shared_scale"][:, None] if "shared_scale" in batch else shared
        return out

    def _expert(self, x: torch.Tensor, expert: int) -> torch.Tensor:
        experts = self._experts
        products = {w: self._linear(x, w, expert) for w in self._dense if w is not experts.down}
        gate, up = (
            products[rows.weight][:, rows.first :: rows.step][:, : experts.intermediate_size]
            for rows in (self._gate or self._up, self._up)
        )
        return self._linear(activate(gate if self._gate else None, up, experts.activation), experts.down, expert)

    def _linear(self, x: torch.Tensor, weight: Weight, expert: int) -> torch.Tensor:
        dense = self._dense[weight]
        return F.linear(x, dense.data[expert], None if dense.bias is None else dense.bias[expert].to(x.dtype))
