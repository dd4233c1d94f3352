"""Telling a checkpoint's quantised linear layers from its other tensors."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..convert.quantization import dequantize
from ..weights import Weight
from .quantization import ProducerConfig
from .quantization.stored import is_stack

_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "k_zero_point", "v_zero_point", "k_bias", "v_bias", "output_scale")


class QuantizedLinear(NamedTuple):
    name: str
    tensors: dict[str, torch.Tensor]  # by the last parts of their names
    producer: ProducerConfig

    @property
    def is_stack(self) -> bool:
        return is_stack(self.tensors)

    def weight(self, device: str = "cpu") -> Weight:
        """Without the bias."""
        tensors = {name: tensor.to(device) for name, tensor in self.tensors.items() if name != "bias"}
        try:
            return self.producer.scheme_of(self.name, tensors).to_weight(tensors)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def expand(self) -> torch.Tensor:
        """The weight of the layer before it was quantised, in fp32."""
        values = dequantize(self.weight(), dtype=torch.float32)
        return values if self.is_stack else values[0]


def split_linears(
    tensors: Mapping[str, torch.Tensor], producer: ProducerConfig
) -> tuple[dict[str, QuantizedLinear], dict[str, torch.Tensor]]:
    """The quantised layers by name, and all other tensors. The scales of a quantised KV cache are left out."""
    modules: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        if name not in _CACHE_SCALES:
            modules[module][name] = tensor
    linears, others = {}, dict[str, torch.Tensor]()
    for module, held in modules.items():
        has_scale = any("weight_scale" in name for name in held)
        if (
            "weight_packed" in held
            or "qweight" in held
            or ("weight" in held and (has_scale or held["weight"].itemsize == 1))
        ):
            linears[module] = QuantizedLinear(module, held, producer)
        elif has_scale or any(each.is_floating_point() and each.itemsize == 1 for each in held.values()):
            raise ValueError(f"{module}: is quantised, but not as a linear layer: it has {', '.join(held)}")
        else:
            others |= {f"{module}.{name}".removeprefix("."): tensor for name, tensor in held.items()}
    return linears, others


def expanded(
    tensors: Mapping[str, torch.Tensor], producer: ProducerConfig, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """The tensors, with no layer quantised."""
    linears, result = split_linears(tensors, producer)
    for name, linear in linears.items():
        result[f"{name}.weight"] = linear.expand().to(dtype)
        if "bias" in linear.tensors:
            result[f"{name}.bias"] = linear.tensors["bias"]
    return result
