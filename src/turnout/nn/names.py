"""What the experts' tensors are called, as parameters and in a state dict."""

import torch

from ..formats import FORMATS, PACKED, QUANTIZED, STORED
from ..weights import Experts, Weight

Tensors = dict[str, torch.Tensor]
FROZEN = (*QUANTIZED, *PACKED)
SUFFIXES = {
    name: {field: f"_prepared_{field}" if name in PACKED else suffix for field, suffix in format.SUFFIXES.items()}
    for name, format in FORMATS.items()
}
_FIELDS = ("data", "scale", "zero_point", "global_scale")
FIELD_NAMES = {  # worked out here, as each call needs them. None stands for a tensor that the format lacks
    (name, format): [name + suffixes[field] if field in suffixes else None for field in _FIELDS] + [f"{name}_bias"]
    for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
    for format, suffixes in SUFFIXES.items()
}
TENSOR_NAMES = frozenset(key for keys in FIELD_NAMES.values() for key in keys if key)  # in any format and layout


def holds_codes(name: str, format: str) -> bool:
    """Whether this tensor holds codes, scales or zero points."""
    return format in FROZEN and not name.endswith("_bias")


def named_projections(experts: Experts) -> dict[str, Weight]:
    """The weights by the names that checkpoints give them, with down last."""
    gate_up = experts.gate_up
    if isinstance(gate_up, tuple):
        return {"gate_proj": gate_up[0], "up_proj": gate_up[1], "down_proj": experts.down}
    return {"up_proj" if experts.layout == "up" else "gate_up_proj": gate_up, "down_proj": experts.down}


def tensors_of(experts: Experts) -> Tensors:
    weights = named_projections(experts).items()
    return {key: tensor for name, weight in weights for key, tensor in tensors_of_weight(name, weight).items()}


def tensors_of_weight(name: str, weight: Weight) -> Tensors:
    parts = STORED[weight.format].as_saved(weight.parts) if weight.format in STORED else weight.parts
    tensors = {name + SUFFIXES[weight.format][field]: tensor for field, tensor in parts.tensors().items()}
    return tensors if weight.bias is None else tensors | {f"{name}_bias": weight.bias}
