"""Reads a transformers experts module as an `Experts`.

This is done on every call, and keeps no tensor: offloading, sharding and PEFT all replace weights between calls.
"""

from typing import Any

import torch

from ...formats.fp8_block import FP8
from ...nn.experts import lora_of
from ...weights import Experts, Weight
from .activation_probe import Gate, activation_of, identify

_PARTS = frozenset(
    [f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias", "_scale_inv")]
    + ["act_fn", "adapter", "parametrizations"]
)


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether these are experts that go through transformers' `experts_implementation`."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def projection_shapes(module: Any) -> dict[str, tuple[int, int, int]]:
    """Each projection's experts, outputs and inputs, with down last."""
    shapes = {}
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        data = getattr(module, name)
        experts, outputs, inputs = (data.mT if module.is_transposed else data).shape
        shapes[name] = experts, outputs, 2 * inputs if data.dtype == torch.int8 else inputs  # FP4 is two to a byte
    return shapes


def read_experts(module: Any) -> Experts:
    """Raises `NotImplementedError` for experts that Turnout would not compute exactly."""
    gate = read_gate(module)
    gate_up = _read_weight(module, "up_proj" if gate[0] == "up" else "gate_up_proj")
    return Experts(gate_up, _read_weight(module, "down_proj"), activation=activation_of(gate), layout=gate[0])


def read_gate(module: Any) -> Gate:
    if module.__dict__.get("activation_scheme", "dynamic") != "dynamic":
        raise refusal(module, "it quantises activations with static scales")
    unknown = [name for name in (*module._parameters, *module._buffers, *module._modules) if name not in _PARTS]
    if unknown:
        raise refusal(module, f"it has {', '.join(unknown)}, which Turnout would leave out")
    gate = identify(module)
    if gate is None:
        raise refusal(module, "its activation is none of Turnout's")
    return gate


def refusal(module: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"Turnout cannot compute {type(module).__name__} of {module.config.model_type!r} exactly: {reason}. "
        "Use another experts_implementation."
    )


def _read_weight(module: Any, name: str) -> Weight:
    data, lora = getattr(module, name), lora_of(module._modules.get("adapter"), name)
    if data.dtype.itemsize > 1:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return Weight(data.mT if module.is_transposed else data, bias=bias, lora=lora)

    if "parametrizations" in module._modules:
        raise refusal(module, "PEFT adds its update to the codes and ignores their scales, unlike turnout.nn.add_lora")
    scale = getattr(module, f"{name}_scale_inv").detach()  # transformers leaves codes and scales requiring gradients
    if data.dtype == torch.int8:
        return Weight(data, "mxfp4", scale=scale.to(torch.float8_e8m0fnu), lora=lora)
    if data.dtype != FP8:
        raise refusal(module, f"its weights are {data.dtype}")
    _, outputs, inputs = data.shape
    height = outputs // 2 if name == "gate_up_proj" else outputs
    block = module.block_size or (height, inputs)
    if name == "gate_up_proj" and height % block[0]:
        raise refusal(module, f"gate and up are joined at row {height}, inside a scale block of {block[0]} rows")
    return Weight(data.detach(), "fp8_block", scale=scale.float(), block=block, lora=lora)
