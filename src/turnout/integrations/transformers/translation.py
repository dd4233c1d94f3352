"""A quantised checkpoint as the state dict of a model whose routed experts are `ExpertsModule`s.

Its values are made when transformers asks for them, so that little more than one layer is ever held twice.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ...checkpoints.linears import QuantizedLinear
from ...convert.stacking import fuse_gate_up, stack_experts
from ...nn import ExpertsModule
from ...weights import Experts, Weight, projections, with_projections
from .experts import is_hooked, projection_shapes, read_experts
from .replacement import TurnoutExperts

_EXPAND = 'quantization_config={"dequantize": True} expands them'


@dataclass
class _Lazy:
    """transformers reads each value of a state dict as `value[...]`, or asks for its shape and reads a shard."""

    make: Callable[[], torch.Tensor]
    get_shape: Callable[[], list[int]]

    def __getitem__(self, index: Any) -> Any:
        return self.make()[index]


def dense_state(linear: QuantizedLinear) -> dict[str, Any]:
    """That of the layer before it was quantised. transformers rounds it to the model's dtype."""
    bias = {f"{linear.name}.bias": linear.tensors["bias"]} if "bias" in linear.tensors else {}
    weight = _Lazy(linear.expand, lambda: list(linear.weight("meta").shape[0 if linear.is_stack else 1 :]))
    return {f"{linear.name}.weight": weight, **bias}


class QuantizedExperts:
    """One module's routed experts.

    Args:
        dense: the module that they replace.
        parts: for gate, up and down, or as many as the checkpoint has, the experts' layers in order, or one stack.
    """

    def __init__(self, path: str, dense: Any, parts: Sequence[Sequence[QuantizedLinear]]) -> None:
        self._path, self._dense, self._parts = path, read_experts(dense), parts
        self._lock, self._made = Lock(), dict[str, torch.Tensor]()
        self._first = first = self._read([linears[0] for linears in parts], "meta")
        count = self._dense.num_experts
        whole = first.map(lambda weight: weight.map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:])))
        self.empty = TurnoutExperts(whole)

    def linear_names(self) -> list[str]:
        return [linear.name for linears in self._parts for linear in linears]

    def state_dict(self) -> dict[str, _Lazy]:
        return {
            name: _Lazy(partial(self._take, name), partial(list, each.shape))
            for name, each in self.empty.state_dict().items()
        }

    def _take(self, name: str) -> torch.Tensor:
        """transformers asks for each once, from several threads."""
        with self._lock:
            if name not in self._made:
                self._made = ExpertsModule(self._read_all()).state_dict()
            return self._made.pop(name)

    def _read_all(self) -> Experts:
        if self._parts[0][0].is_stack:
            return self._read([linears[0] for linears in self._parts], "cpu")
        return stack_experts(self._read_each(), self._dense.num_experts, torch.device("cpu"))

    def _read_each(self) -> Iterator[Experts]:
        expected = [_describe(weight) for weight in projections(self._first)]
        for linears in zip(*self._parts, strict=True):
            expert = self._read(linears, "cpu")
            if (got := [_describe(weight) for weight in projections(expert)]) != expected:
                raise ValueError(f"{linears[0].name}: expected {expected}, as the first expert is, got {got}")
            yield expert

    def _read(self, linears: Sequence[QuantizedLinear], device: str) -> Experts:
        *before, down = weights = [self._weight(linear, device) for linear in linears]
        if _describe(before[0]) != _describe(before[-1]) or before[0].format != down.format:
            got = ", ".join(
                f"{each.name} is {_describe(weight)}" for each, weight in zip(linears, weights, strict=True)
            )
            raise ValueError(f"two formats within one expert are not supported: {got}; {_EXPAND}")
        weights = [fuse_gate_up(*before), down]
        count = self._dense.num_experts if linears[0].is_stack else 1
        for weight, dense in zip(weights, projections(self._dense), strict=True):
            if weight.shape != (expected := (count, *dense.shape[1:])):
                raise ValueError(
                    f"{self._path}: expected shape {list(expected)}, by the config, got {list(weight.shape)}"
                )
        return with_projections(self._dense, weights)

    def _weight(self, linear: QuantizedLinear, device: str) -> Weight:
        weight, bias, own = linear.weight(device), linear.tensors.get("bias"), self._dense.down.bias
        if own is None:
            if bias is not None and bias.any():  # AutoGPTQ gave every layer a bias of zeros
                raise ValueError(f"{linear.name}: has a bias, which the model's experts do not")
            return weight
        if bias is None:
            raise ValueError(f"{linear.name}: has no bias, which the model's experts do")
        return replace(weight, bias=bias.to(device, own.dtype).view(weight.shape[:2]))


def find_experts(
    model: PreTrainedModel, linears: Mapping[str, QuantizedLinear], conversions: list[Any]
) -> dict[str, QuantizedExperts]:
    """By their paths in the model. A layer belongs to the parameter that transformers would load its weight into."""
    hooked: dict[str, Any] = {path: module for path, module in model.named_modules() if is_hooked(module)}
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    keys = model.state_dict()

    found: dict[str, dict[str, list[list[QuantizedLinear]]]] = defaultdict(dict)
    for linear in linears.values():
        key, pattern = rename_source_key(f"{linear.name}.weight", renamings, converters, model.base_model_prefix, keys)
        path, _, name = key.rpartition(".")
        if path not in hooked or key not in keys:
            continue
        converter = by_pattern[pattern] if pattern else None  # without one, the key was only renamed
        patterns: list[Any] = converter.source_patterns if converter else [pattern]
        steps = {type(each) for each in converter.operations} if converter else set()
        if steps - {MergeModulelist, Concatenate} != ({Transpose} if hooked[path].is_transposed else set()):
            raise NotImplementedError(
                f"Turnout cannot keep the experts of {model.config.model_type!r} quantised; {_EXPAND}"
            )
        found[path].setdefault(name, [[] for _ in patterns])[patterns.index(pattern)].append(linear)
    return {path: QuantizedExperts(path, hooked[path], _in_order(path, hooked[path], found[path])) for path in found}


def _in_order(path: str, module: Any, found: dict[str, list[list[QuantizedLinear]]]) -> list[list[QuantizedLinear]]:
    parts = []
    for name, (count, _, _) in projection_shapes(module).items():
        for linears in found.get(name, [[]]):
            if len(linears) == 1 and linears[0].is_stack:
                parts.append(linears)
                continue
            numbered = {linear.name.split(".")[-2]: linear for linear in linears}
            if absent := [expert for expert in range(count) if str(expert) not in numbered]:
                raise ValueError(f"{path}: {name} of expert {absent[0]} is missing, or is not quantised as others are")
            if len(linears) != count:
                raise ValueError(f"{path}: expected {count} experts, by the config, got {len(linears)}")
            parts.append([numbered[str(expert)] for expert in range(count)])
    return parts


def _describe(weight: Weight) -> str:
    tensors = (f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in weight.tensors().items())
    return f"{weight.format} ({', '.join(tensors)})"
