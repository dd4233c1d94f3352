"""An engine's layer, whose parameters are converted for Turnout's kernels in the memory that they already have.

Captured graphs go on reading those addresses, and the engine goes on moving, offloading and reloading those objects.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple

import torch

from ...convert.prepare import prepare, unprepare
from ...formats.parts import Block
from ...unchecked import UncheckedExperts, UncheckedWeight
from ...weights import Experts, Placement, projections
from .recipe import Recipe

STEMS = "w13", "w2"


class _Holders(NamedTuple):
    """Which parameter has each tensor of a weight."""

    format: str
    names: dict[str, str]
    shape: torch.Size  # of the codes
    block: Block | None


class ExpertParameters:
    """Holds no tensor: each call reads the layer's parameters, so it sees whatever has been done to them."""

    def __init__(self, layer: torch.nn.Module, recipe: Recipe) -> None:
        self.layer, self.recipe = layer, recipe
        self._storages = dict(zip(STEMS, (recipe.gate_up, recipe.down), strict=True))
        self._holders: list[_Holders] = []
        self.hidden_size = 0  # with any padding; known once they are converted

    @property
    def is_converted(self) -> bool:
        """Converted codes are kept flat. A reload gives them back their three axes, without telling the plugin."""
        return self._tensor(f"w2_{self.recipe.down.leaves[0]}").ndim == 2

    def experts(self) -> Experts:
        return self.unchecked(None).build()

    def unchecked(self, placement: Placement | None) -> UncheckedExperts:
        """For a call, which checks them only if no launch script knows their outline yet."""
        if not self._holders:
            raise RuntimeError("The layer was called before process_weights_after_loading")
        weights = []
        for held in self._holders:
            tensors: dict[str, Any] = {field: self._tensor(name) for field, name in held.names.items()}
            data = tensors.pop("data").view(held.shape)
            weights.append(UncheckedWeight(data, held.format, block=held.block, **tensors))
        recipe = self.recipe
        return UncheckedExperts(tuple(weights), recipe.activation, recipe.layout, recipe.weight_on, placement=placement)

    def as_loaded(self) -> Experts:
        """Without the biases."""
        gate_up, down = (
            storage.read({leaf: self._tensor(f"{stem}_{leaf}") for leaf in storage.leaves})
            for stem, storage in self._storages.items()
        )
        recipe = self.recipe
        return Experts(gate_up, down, activation=recipe.activation, layout=recipe.layout, weight_on=recipe.weight_on)

    def convert(self, biases: Mapping[str, str]) -> None:
        """After every load. `biases` has the parameter's name for each stem that has one."""
        if self.is_converted:
            return
        prepared = prepare(self.as_loaded())
        self._holders, self.hidden_size = [], prepared.hidden_size
        for (stem, storage), weight in zip(self._storages.items(), projections(prepared), strict=True):
            tensors, loaded = weight.tensors(), [f"{stem}_{leaf}" for leaf in storage.leaves]
            # Zero points and global scales get new parameters, so that `restore` finds the loaded ones unchanged.
            added = [f"{stem}_turnout_{field}" for field in tensors if field not in ("data", "scale")]
            names = dict(zip(tensors, loaded[:2] + added, strict=True))
            is_repacked = weight.data.dtype != self._tensor(loaded[0]).dtype or weight.data.ndim > 3
            if is_repacked or added:
                for field, tensor in (tensors | {"data": weight.data.flatten(1)}).items():
                    self._put(names[field], tensor)
            if stem in biases:
                names["bias"] = biases[stem]
            self._holders.append(_Holders(weight.format, names, weight.data.shape, weight.block))

    def restore(self) -> None:
        """The exact inverse of `convert`, so that a load may leave out any tensor."""
        if self.is_converted:
            weights = projections(unprepare(self.experts()))
            for (stem, storage), weight in zip(self._storages.items(), weights, strict=True):
                for leaf, tensor in storage.write(weight).items():
                    self._put(f"{stem}_{leaf}", tensor)

    def guard_loaders(self, advice: str, is_elsewhere: Callable[..., bool] = lambda *_, **__: False) -> None:
        """A loader will raise where it would write to converted weights. `is_elsewhere` takes its arguments."""

        def guarded(loader: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(loader)
            def load(*args: Any, **options: Any) -> Any:
                if self.is_converted and not is_elsewhere(*args, **options):
                    raise RuntimeError(
                        f"Turnout has repacked this layer's {self.recipe}, so a checkpoint's tensors cannot be copied "
                        f"straight in. {advice}"
                    )
                return loader(*args, **options)

            vars(load)["is_guarded"] = True
            return load

        loaded = [f"{stem}_{leaf}" for stem, storage in self._storages.items() for leaf in storage.leaves]
        biases = [held.names["bias"] for held in self._holders if "bias" in held.names]
        for parameter in loaded + biases if self.is_converted else ():
            attributes = vars(getattr(self.layer, parameter))
            for name in attributes.keys() & {"weight_loader", "_weight_loader"}:
                if not hasattr(attributes[name], "is_guarded"):
                    attributes[name] = guarded(attributes[name])

    def _tensor(self, name: str) -> torch.Tensor:
        return getattr(self.layer, name).data  # a subclass of Parameter would send every call through the dispatcher

    def _put(self, name: str, tensor: torch.Tensor) -> None:
        """A parameter's memory never shrinks, so only the first conversion can move it."""
        tensor = tensor.clone(memory_format=torch.contiguous_format)  # it may be a view of what it replaces
        if not hasattr(self.layer, name):
            return self.layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        parameter = getattr(self.layer, name)
        memory, start = parameter.untyped_storage(), parameter.storage_offset() * parameter.itemsize
        if start + tensor.nbytes <= memory.nbytes():
            tensor = (
                tensor.new_empty(0).set_(memory, start // tensor.itemsize, tensor.shape, tensor.stride()).copy_(tensor)
            )
        parameter.data = tensor
