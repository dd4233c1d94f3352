"""Turnout: the Mixture-of-Experts layer for PyTorch on NVIDIA GPUs."""

from .activations import Activation
from .functional import apply_experts, grouped_mm, moe, plan, route
from .quantization import dequantize, quantize
from .routing import Router, Routing
from .schedule import Plan
from .weights import Experts, Placement, Weight

__all__ = [
    "Activation",
    "Experts",
    "Placement",
    "Plan",
    "Router",
    "Routing",
    "Weight",
    "apply_experts",
    "dequantize",
    "grouped_mm",
    "moe",
    "plan",
    "quantize",
    "route",
]
