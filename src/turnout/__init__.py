"""Turnout: the Mixture-of-Experts layer for PyTorch on NVIDIA GPUs."""

from . import nn
from .activations import Activation
from .checkpoints import LoadedLayer, load_experts
from .convert.prepare import prepare, unprepare
from .convert.quantization import dequantize, quantize
from .dryrun import flops as _flops  # it gives PyTorch its formulas
from .dryrun.explain import Explanation, explain
from .dryrun.warmup import warmup
from .functional import apply_experts, grouped_experts, grouped_mm, moe, moe_block, plan, route, router_logits
from .integrations import huggingface as _huggingface  # it adds itself to `nn.libraries`
from .routing import Router, Routing
from .schedule import Plan
from .weights import Experts, Lora, Placement, Weight

__version__ = "0.1.0"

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
    "grouped_experts",
    "grouped_mm",
    "load_experts",
    "moe",
    "moe_block",
    "nn",
    "plan",
    "prepare",
    "quantize",
    "route",
    "router_logits",
    "unprepare",
    "warmup",
]
