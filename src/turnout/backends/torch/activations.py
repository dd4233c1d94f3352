"""The function between an expert's two projections."""

import torch
import torch.nn.functional as F

from ...activations import Activation

_FUNCTIONS = {
    "silu": lambda gate, alpha: F.silu(gate),
    "gelu_tanh": lambda gate, alpha: F.gelu(gate, approximate="tanh"),
    "relu2": lambda gate, alpha: gate.relu().square(),
    "gpt_oss": lambda gate, alpha: gate * torch.sigmoid(alpha * gate),
}
_SLOPES = {
    "silu": lambda gate, alpha: torch.ops.aten.silu_backward(torch.ones_like(gate), gate),
    "gelu_tanh": lambda gate, alpha: torch.ops.aten.gelu_backward(torch.ones_like(gate), gate, approximate="tanh"),
    "relu2": lambda gate, alpha: 2 * gate.relu(),
    "gpt_oss": lambda gate, alpha: torch.ops.aten.silu_backward(torch.ones_like(gate), alpha * gate),
}


def activate(gate: torch.Tensor | None, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    function, alpha, limit = _FUNCTIONS[activation.name], activation.alpha, activation.limit
    if gate is None:
        return function(up, alpha)
    if limit is None:
        return function(gate, alpha) * up
    if activation.clamp == "before":
        gate = function(gate.clamp(max=limit), alpha)
    else:
        gate = function(gate, alpha).clamp(max=limit)
    up = up.clamp(-limit, limit)
    return gate * (up + 1 if activation.name == "gpt_oss" else up)


def slopes(gate: torch.Tensor | None, up: torch.Tensor, activation: Activation) -> tuple[torch.Tensor, torch.Tensor]:
    """The derivatives of `activate` by the gate and by `up`. A clamp lets the gradient pass at the limit itself."""
    function, slope, alpha = _FUNCTIONS[activation.name], _SLOPES[activation.name], activation.alpha
    if gate is None:
        return torch.zeros_like(up), slope(up, alpha)
    limit = activation.limit or torch.inf
    value = function(gate.clamp(max=limit) if activation.clamp == "before" else gate, alpha)
    capped = (gate if activation.clamp == "before" else value) > limit
    by_gate = slope(gate, alpha).masked_fill(capped, 0) * (up.clamp(-limit, limit) + (activation.name == "gpt_oss"))
    return by_gate, (value if activation.clamp == "before" else value.clamp(max=limit)).masked_fill(up.abs() > limit, 0)
