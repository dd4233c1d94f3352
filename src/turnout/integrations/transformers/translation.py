"""A quantised checkpoint as the state dict of a model whose routed experts are `ExpertsModule`s.

Its values are made when transformers asks for them, so that little more than one layer is ever held twice.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ...checkpoints.experts import stack_experts
from ...checkpoints.quantization import ProducerConfig, fuse_gate_up
from ...convert.quantization import dequantize
from ...formats import STORED
from ...formats.parts import OUTPUTS
from ...nn import ExpertsModule
from ...weights import Experts, Weight, projections, with_projections
from .experts import is_hooked, projection_shapes, read_experts

_CODES = ("weight_packed", "qweight", "weight")
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "k_zero_point", "v_zero_point", "k_bias", "v_bias", "output_scale")
_EXPAND = 'quantization_config={"dequantize": True} expands them'


@dataclass
class _Lazy:
    """transformers reads each value of a state dict as `value[...]`, or asks for its shape and reads a shard."""

    make: Callable[[], torch.Tensor]
    get_shape: Callable[[], list[int]]

    def __getitem__(self, index: Any) -> Any:
        return self.make()[index]


class QuantizedLinear(NamedTuple):
    name: str
    tensors: dict[str, torch.Tensor]  # by the last parts of their names
    producer: ProducerConfig

    @property
    def is_stack(self) -> bool:
        return next(self.tensors[name] for name in _CODES if name in self.tensors).ndim > 2

    def weight(self, device: str = "cpu") -> Weight:
        """Without the bias."""
        tensors = {name: tensor.to(device) for name, tensor in self.tensors.items() if name != "bias"}
        try:
            return self.producer.scheme_of(self.name, tensors).to_weight(tensors)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def state_dict(self) -> dict[str, Any]:
        """That of the layer before it was quantised."""
        bias = {f"{self.name}.bias": self.tensors["bias"]} if "bias" in self.tensors else {}
        return {f"{self.name}.weight": _Lazy(self._expand, self._shape), **bias}

    def _shape(self) -> list[int]:
        return list(self.weight("meta").shape[0 if self.is_stack else 1 :])

    def _expand(self) -> torch.Tensor:
        values = dequantize(self.weight(), dtype=torch.float32)  # transformers rounds it to the model's dtype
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
        self.empty = ExpertsModule(whole)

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
        for linear in linears:  # AutoGPTQ gave every layer a bias of zeros
            if "bias" in linear.tensors and linear.tensors["bias"].any():
                raise ValueError(f"{linear.name}: has a bias, which the model's experts do not")
        *before, down = weights = [linear.weight(device) for linear in linears]
        if _describe(before[0]) != _describe(before[-1]) or before[0].format != down.format:
            got = ", ".join(
                f"{each.name} is {_describe(weight)}" for each, weight in zip(linears, weights, strict=True)
            )
            raise ValueError(f"two formats within one expert are not supported: {got}; {_EXPAND}")
        weights = [before[0] if len(before) == 1 else _fuse(*before), down]
        count = self._dense.num_experts if linears[0].is_stack else 1
        for weight, dense in zip(weights, projections(self._dense), strict=True):
            if weight.shape != (expected := (count, *dense.shape[1:])):
                raise ValueError(
                    f"{self._path}: expected shape {list(expected)}, by the config, got {list(weight.shape)}"
                )
        return with_projections(self._dense, weights)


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
        is_simple = not converter or all(type(each) in (MergeModulelist, Concatenate) for each in converter.operations)
        if not is_simple or hooked[path].is_transposed or hooked[path].has_bias:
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


def _fuse(gate: Weight, up: Weight) -> Weight:
    """Always one weight, so that adapters fit the dense model too. Blocks shrink until one ends with the gate."""
    rows = gate.shape[1]
    finer = (each.with_parts(STORED[each.format].cut(each.parts, OUTPUTS, slice(0, rows), rows)) for each in (gate, up))
    fused = fuse_gate_up(*finer)
    assert isinstance(fused, Weight)
    return fused


def _describe(weight: Weight) -> str:
    tensors = (f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in weight.tensors().items())
    return f"{weight.format} ({', '.join(tensors)})"
