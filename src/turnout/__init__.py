"""Turnout: the Mixture-of-Experts layer for PyTorch on NVIDIA GPUs."""

from . import nn
from .activations import Activation
from .checkpoints import LoadedLayer, load_experts
from .explain import Explanation, explain
from .functional import apply_experts, grouped_mm, moe, plan, route
from .prepare import prepare, unprepare
from .quantization import dequantize, quantize
from .routing import Router, Routing
from .schedule import Plan
from .warmup import warmup
from .weights import Experts, Lora, Placement, Weight

__all__ = [
    "Activation",
    "Experts",
    "Explanation",
    "LoadedLayer",
    "Lora",
    "Placement",
    "Plan",
    "Router",
    "Routing",
    "Weight",
    "apply_experts",
    "dequantize",
    "explain",
    "grouped_mm",
    "load_experts",
    "moe",
    "nn",
    "plan",
    "prepare",
    "quantize",
    "route",
    "unprepare",
    "warmup",
]
