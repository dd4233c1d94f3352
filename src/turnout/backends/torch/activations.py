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
