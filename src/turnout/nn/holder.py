"""The tensors of an `Experts` as a module's parameters, by name, whether or not they are prepared."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch

from ..convert.prepare import pack_weight, unprepare
from ..errors import bad_value
from ..formats import stored_name
from ..formats.strips import is_deinterleaved
from ..unchecked import UncheckedExperts, UncheckedWeight
from ..weights import Experts, Lora, Placement, Weight
from .attachments import changed_names, refuse_losing_changes
from .distributed import is_sharded, meta_like, on_shards
from .distributed_patches import patch_distributed
from .libraries import Loras
from .names import (
    FIELD_NAMES,
    FROZEN,
    TENSOR_NAMES,
    Tensors,
    holds_codes,
    named_projections,
    tensors_of,
    tensors_of_weight,
)
from .pinned import PinnedDtypes
from .state_checks import find_problem
from .write_through import Origin, WriteThrough, unwrapped


class ExpertsHolder(PinnedDtypes):
    """Prepared parameters have names of their own. A checkpoint's names stay attributes, and mean what they did."""

    _format: str
    _placement: Placement | None
    _names: tuple[str, ...] = ()
    _unpacked_forms: Mapping[str, tuple[torch.Size, torch.dtype]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._format in FROZEN:
            patch_distributed()

    def __getattr__(self, name: str) -> Any:
        if name in self._unpacked_forms:
            return self._unpacked(next(filter(name.startswith, self._blocks)))[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._unpacked_forms:
            if problem := find_problem(value, self._saved()[name], is_exact=True):
                raise ValueError(f"{name}: {problem}. To replace it with something else, call unprepare() first.")
            getattr(self, name).copy_(value.detach())
        elif name in TENSOR_NAMES and name not in self._names and value is not None:
            raise bad_value(
                name,
                f"one of these experts' own tensors, {', '.join(self._saved())}. load_state_dict rounds dense weights "
                "into quantised experts, and a new ExpertsModule takes other tensors",
                "a name that they would not read",
            )
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for name in vars(self).keys() & changed_names(self):  # pruning renews it only when the module is called
            vars(self)[name] = fn(vars(self)[name].detach())
        return super()._apply(fn, recurse)

    def on_meta(self) -> Experts:
        """The routed experts' sizes and format, however their tensors are sharded."""
        return self._experts_of({name: meta_like(tensor) for name, tensor in self._tensors().items()}, self._format)

    def _routed(self) -> Experts:
        """Without the shared expert, the placement and LoRA, for converting them."""
        if any(map(is_sharded, self._tensors().values())):
            raise NotImplementedError(
                "These experts are sharded: quantise or prepare them before fully_shard or shard_experts"
            )
        return self._experts_of(self._tensors(), self._format)

    def _experts_of(self, tensors: Tensors, format: str) -> Experts:
        return self._unchecked(tensors, format, {}).build()

    def _saved(self) -> Tensors:
        """The state dict's tensors on the meta device. A prepared parameter is no guide to those."""
        names = {*self._names} - {*changed_names(self), *(self._pinned if self._unpacked_forms else ())}
        forms = self._unpacked_forms.items()
        saved = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in forms}
        return saved | {name: meta_like(self._checked(name)) for name in self._names if name in names}

    def _codes(self, projection: str) -> Tensors:
        return {name: self._checked(name) for name in self._names if name.startswith(projection) and self.pins(name)}

    def _unpacked(self, projection: str) -> Tensors:
        """Its codes and scales in checkpoint layout."""
        return on_shards(partial(self._unpack, projection), self._codes(projection))

    def _unpack(self, projection: str, held: Tensors) -> Tensors:
        """`held` are the prepared tensors, or this rank's shards of them."""
        held = {name: tensor.detach() for name, tensor in held.items()}
        prepared = self._weight(projection, held, self._format)

        def read(name: str) -> torch.Tensor:
            return tensors_of_weight(projection, unprepare(prepared))[name]

        def write(name: str, tensor: torch.Tensor) -> None:
            changed = tensors_of_weight(projection, unprepare(prepared)) | {name: tensor}
            for key, new in self._pack(projection, is_deinterleaved(prepared.data), changed).items():
                held[key].copy_(new)

        return {
            name: each
            if each.is_meta
            else WriteThrough.of(each, Origin(each, partial(read, name), partial(write, name)))
            for name, each in tensors_of_weight(projection, unprepare(prepared)).items()
        }

    def _pack(self, projection: str, interleaved: bool, tensors: Tensors) -> Tensors:
        weight = self._weight(projection, tensors, stored_name(self._format))
        return tensors_of_weight(projection, pack_weight(weight, interleaved))

    def _tensors(self) -> Tensors:
        return {name: self._checked(name) for name in self._names}

    def _weight(self, name: str, tensors: Any, format: str) -> Weight:
        return self._unchecked_weight(name, tensors, format, None).build()

    def _unchecked_weight(self, name: str, tensors: Any, format: str, lora: Lora | None) -> UncheckedWeight:
        data, scale, zero_point, global_scale, bias = map(tensors.get, FIELD_NAMES[name, format])
        return UncheckedWeight(data, format, scale, zero_point, global_scale, bias, self._blocks[name], lora)

    def _unchecked(self, tensors: Any, format: str, loras: Loras, **more: Any) -> UncheckedExperts:
        weights = tuple([self._unchecked_weight(name, tensors, format, loras.get(name)) for name in self._blocks])
        return UncheckedExperts(weights, **self._options, **more)

    def _become(self, experts: Experts) -> Self:
        if experts.down.format != self._format:
            self._hold(experts)
        return self

    def _hold(self, experts: Experts) -> None:
        refuse_losing_changes(self)
        before, tensors = {name: getattr(self, name) for name in self._names}, tensors_of(experts)
        was_frozen = bool(before) and self._format in FROZEN
        for name in before:
            delattr(self, name)
        self._unpacked_forms = {}
        self._format, self._options, self._names = experts.down.format, _options_of(experts), tuple(tensors)
        self._blocks = {name: weight.block for name, weight in named_projections(experts).items()}
        for name, tensor in tensors.items():
            if not (was_frozen and tensor is before.get(name)):  # a bias that was unfrozen goes on training
                tensor = unwrapped(tensor)
                held = tensor.contiguous() if 0 in tensor.stride() else tensor  # loading writes to every element
                tensor = torch.nn.Parameter(held.detach(), requires_grad=self._format not in FROZEN)
            setattr(self, name, tensor)
        self._pinned = {name: tensor.dtype for name, tensor in tensors.items() if holds_codes(name, self._format)}
        saved = tensors_of(unprepare(self.on_meta()))
        self._unpacked_forms = {name: (each.shape, each.dtype) for name, each in saved.items() if name not in tensors}
        if self._pinned:
            patch_distributed()
        if self._placement is not None and self._placement.map is not None:
            self._pinned["placement_map"] = self._placement.map.dtype


def _options_of(experts: Experts) -> dict[str, Any]:
    return {name: getattr(experts, name) for name in ("activation", "layout", "weight_on", "rounding")}
