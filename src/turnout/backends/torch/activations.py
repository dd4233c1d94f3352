"""The function between an expert's two projections."""

import torch
import torch.nn.functional as F

from ...activations import Activation

_TANH_SLOPE, _TANH_CUBE = (8 / torch.pi) ** 0.5, 0.044715

_FUNCTIONS = {  # PyTorch's own GELUs cancel to zero far below it
    "silu": lambda gate, alpha: F.silu(gate),
    "gelu": lambda gate, alpha: gate * _normal_cdf(gate),
    "gelu_tanh": lambda gate, alpha: gate * torch.sigmoid(_TANH_SLOPE * (gate + _TANH_CUBE * gate**3)),
    "relu": lambda gate, alpha: gate.relu(),
    "relu2": lambda gate, alpha: gate.relu().square(),
    "gpt_oss": lambda gate, alpha: gate * torch.sigmoid(alpha * gate),
}
_SLOPES = {
    "silu": lambda gate, alpha: _sigmoid_slope(gate, gate),
    "gelu": lambda gate, alpha: _normal_cdf(gate) + gate * torch.exp(-gate.square() / 2) / (2 * torch.pi) ** 0.5,
    "gelu_tanh": lambda gate, alpha: _sigmoid_slope(*(_TANH_SLOPE * (gate + n * _TANH_CUBE * gate**3) for n in (1, 3))),
    "relu": lambda gate, alpha: (gate > 0).to(gate.dtype),
    "relu2": lambda gate, alpha: 2 * gate.relu(),
    "gpt_oss": lambda gate, alpha: _sigmoid_slope(alpha * gate, alpha * gate),
}


def _normal_cdf(value: torch.Tensor) -> torch.Tensor:
    return torch.erfc(value * -(0.5**0.5)) / 2


def _sigmoid_slope(argument: torch.Tensor, stretch: torch.Tensor) -> torch.Tensor:
    """That of u sigmoid(z), where `stretch` is u dz/du."""
    return argument.sigmoid() * (1 + torch.sigmoid(-argument) * stretch)


def activate(
    gate: torch.Tensor | None, up: torch.Tensor, activation: Activation, own: torch.Tensor | None = None
) -> torch.Tensor:
    """`own` is an expert's row of an activation table."""
    function = _FUNCTIONS[activation.name]
    limit, alpha, beta = (activation.limit, activation.alpha, activation.name == "gpt_oss") if own is None else own
    if gate is None:
        return function(up, alpha)
    if limit is None:
        return function(gate, alpha) * up
    if activation.clamp == "before":
        gate = function(gate.clamp(max=limit), alpha)
    else:
        gate = function(gate, alpha).clamp(max=limit)
    return gate * (up.clamp(-limit, limit) + beta)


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
