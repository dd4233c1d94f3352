"""The tensors of one layer's MoE block, by their names within it."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ..errors import bad_value, check_tensor
from ..weights import Weight
from .files import Checkpoint
from .quantization import CODES, PLAIN, Scheme, is_plain

ROUTERS = ("gate", "router", "router.layer", "router.proj")
BESIDE_THE_ROUTER = ("bias", "e_score_correction_bias", "tid2eid")
# Only the decoder's layers, and not those of a draft model or a vision tower.
_LAYER = r"(?:(?:model|language_model|backbone)\.)*(?:layers|blocks)\.(\d+)\."
_ROUTER_NAME = re.compile(
    rf"({_LAYER}(?:(?:mlp|block_sparse_moe|ffn|feed_forward|mixer)\.)?)(?:{'|'.join(ROUTERS)})\.(?:{'|'.join(CODES)})"
)
_LOOSE_PARTS = ("router.", "experts.", "pre_feedforward_layernorm_2.")  # of Gemma 4's block, which is no module
_ADAPTER = "experts.adapter."  # factors that are saved beside the weights, for a trainer to resume from
# A stack of experts is a parameter, whose other tensors lie beside it under its name and a suffix.
_STACK = re.compile(r"(experts\.(?:gate_up|up|down)_proj)(?:_(\w+))?")
_SUFFIXES = {None: "weight", "blocks": "weight", "scales": "weight_scale", "scale_inv": "weight_scale_inv"}


class StoredLinear(NamedTuple):
    scheme: Scheme
    weight: Weight  # on the CPU, and perhaps a view of the mapped file, of which only touched pages get read


def moe_prefixes(checkpoint: Checkpoint) -> dict[int, str]:
    """What the names of each MoE block's tensors begin with, by its layer."""
    listing, files = checkpoint.locate_tensors()
    prefixes = {int(match[2]): match[1] for match in map(_ROUTER_NAME.fullmatch, files) if match}
    if not prefixes:
        raise ValueError(f"{listing}: none of its {len(files)} tensors is the router of an MoE block")
    return prefixes


class MoeBlock:
    def __init__(self, checkpoint: Checkpoint, layer: int, device: torch.device) -> None:
        self._listing, files = checkpoint.locate_tensors()
        prefixes = moe_prefixes(checkpoint)
        if layer not in prefixes:
            raise bad_value("layer", f"one that has experts in {checkpoint.source} ({_list(sorted(prefixes))})", layer)
        self._checkpoint, self._prefix, self.device = checkpoint, prefixes[layer], device
        parts = _LOOSE_PARTS if self._prefix.endswith(f".{layer}.") else ("",)
        starts = tuple(self._prefix + part for part in parts)
        self._files = {name.removeprefix(self._prefix): file for name, file in files.items() if name.startswith(starts)}
        self._unread = {name for name in self._files if not name.startswith(_ADAPTER)}
        self._modules_tensors: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self._files:
            stack = _STACK.fullmatch(name)
            module, _, leaf = (stack[1], "", _SUFFIXES.get(stack[2], stack[2])) if stack else name.rpartition(".")
            self._modules_tensors[module][leaf] = name

    def find(self, *names: str) -> str | None:
        """The first of these spellings that the block has."""
        return next((name for name in names if name in self._files), None)

    def find_linear(self, *modules: str) -> str | None:
        return next((module for module in modules if self._codes_of(module)), None)

    def require_linear(self, *modules: str) -> str:
        module = self.find_linear(*modules)
        if module is None:
            raise self.error(" or ".join(f"{module}.weight" for module in modules), "no such tensor")
        return module

    def stored_shape(self, module: str) -> torch.Size:
        return self._read(self._codes_of(module)).shape

    def linear(self, module: str, *, transpose: bool = False, apart: Collection[str] = ()) -> StoredLinear:
        """A linear layer or a stack of them. The tensors named in `apart` lie in it, but are no part of it."""
        names = {leaf: name for leaf, name in self._modules_tensors[module].items() if leaf not in apart}
        scheme, tensors = self._scheme_of(module, names), {leaf: self._read(name) for leaf, name in names.items()}
        if transpose:
            tensors = {leaf: tensor.mT if tensor.ndim == 3 else tensor for leaf, tensor in tensors.items()}
        try:
            return StoredLinear(scheme, scheme.to_weight(tensors))
        except ValueError as error:
            raise self.error(module, error) from error

    def load(self, names: Sequence[str], shape: Sequence[int | str], dtypes: Collection[torch.dtype]) -> torch.Tensor:
        """A copy on the device, which owes nothing to the file."""
        name = self.find(*names)
        if name is None:
            raise self.error(" or ".join(names), "no such tensor")
        tensor = self._read(name)
        try:
            check_tensor("data", tensor, shape, dtypes)
        except (ValueError, TypeError) as error:
            raise self.error(name, error) from error
        return tensor.to(self.device, copy=True)

    def skip(self, modules: Collection[str]) -> None:
        """These modules are another rank's to read, or have no effect."""
        prefixes = tuple(f"{module}." for module in modules)
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_all_read(self, starts: tuple[str, ...] = ("",)) -> None:
        """Of the names with one of those starts. A shared expert of size 0 leaves empty tensors."""
        for name in sorted(self._unread):
            if name.startswith(starts) and self._read(name).numel():
                raise self.error(name, "a tensor that this architecture is not known to have")

    def error(self, name: str, problem: object) -> ValueError:
        """`name` is a tensor's or a module's."""
        file = self._files.get(self._codes_of(name) or name)
        path = self._listing if file is None else self._checkpoint.config_path.parent / file
        return ValueError(f"{path}: {self._prefix}{name}: {problem}")

    def _codes_of(self, module: str) -> str:
        names = self._modules_tensors.get(module, {})
        return next((names[leaf] for leaf in CODES if leaf in names), "")

    def _scheme_of(self, module: str, stored: Collection[str]) -> Scheme:
        if is_plain(stored):
            return PLAIN
        path, quantization = self._checkpoint.quantization
        if quantization is None:
            raise self.error(module, f"has {', '.join(sorted(stored))}, but {path.name} gives no quantization_config")
        try:
            return quantization.scheme_of(self._prefix + module, stored)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    def _read(self, name: str) -> torch.Tensor:
        self._unread.discard(name)
        return self._checkpoint.read(self._files[name], self._prefix + name)


def _list(layers: list[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]} to {layers[-1]}"
    return ", ".join(map(str, layers))
