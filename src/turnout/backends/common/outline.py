"""All about some arguments that decides which kernels they launch: everything but their addresses and values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from ...activations import Activation
from ...device import Gpu
from ...errors import plain
from ...routing import Router, RouterWeights
from ...strides import last_offset
from ...unchecked import UncheckedExperts
from ...weights import Experts, Placement, Weight
from .symbolic import Guards, Symbol, SymbolicTensor, value_of

ALIGNMENT = 16  # the most that Triton specialises on
_ATOMS = frozenset((bool, str, torch.dtype, Gpu, Activation, Router))
_FIXED = frozenset((Experts, UncheckedExperts, Weight, Placement, RouterWeights))  # they do not grow with the batch


class CallOutline(NamedTuple):
    """It holds no tensor, and can be pickled."""

    key: tuple[Any, ...]
    sizes: tuple[int, ...]  # those left out of the key, as they may grow with the batch
    misalignments: tuple[int, ...]

    @classmethod
    def of(cls, *args: Any) -> "CallOutline":
        key: list[Any] = []
        sizes: list[int] = []
        tensors: list[torch.Tensor] = []
        flatten(args, key, sizes, tensors)
        return cls(tuple(key), tuple(sizes), tuple([tensor.data_ptr() % ALIGNMENT for tensor in tensors]))

    def on_meta(self, guards: Guards | None = None) -> tuple[tuple[Any, ...], list[torch.Tensor]]:
        """The arguments, and their tensors in order. With `guards`, the sizes are the symbols n0, n1, ..."""
        tensors: list[torch.Tensor] = []
        sizes = iter(self.sizes if guards is None else _symbols(self.sizes, guards))

        def tensor(dtype: torch.dtype, device: torch.device, shape: Any, strides: Any) -> torch.Tensor:
            if is_growing := len(shape) < len(strides):
                shape = next(sizes), *shape
                strides = [next(sizes) if stride is None else stride for stride in strides]
            layout = [*map(value_of, shape)], [*map(value_of, strides)]
            offset = self.misalignments[len(tensors)] // dtype.itemsize
            extent = offset + 1 + max(last_offset(*layout), 0)
            made = torch.empty(extent, dtype=dtype, device="meta").as_strided(*layout, offset)
            tensors.append(SymbolicTensor.of(made, shape, strides) if is_growing and guards is not None else made)
            return tensors[-1]

        return tuple(_unflatten(iter(self.key), tensor)), tensors


def _symbols(sizes: tuple[int, ...], guards: Guards) -> list[Any]:
    """PyTorch treats 0 and 1 specially, so those are taken as they are."""
    symbols = [Symbol(size, f"n{number}", guards) for number, size in enumerate(sizes)]
    return [symbol if symbol > 1 else symbol.guard() for symbol in symbols]


def flatten(values: Iterable[Any], key: list[Any], sizes: list[int] | None, tensors: list[torch.Tensor]) -> None:
    """Takes tensors and plain values, in tuples and dataclasses. This runs on every call."""
    for value in values:
        if value is None or (kind := type(value)) in _ATOMS:
            key.append(value)
        elif issubclass(kind, torch.Tensor):
            shape, strides = value.shape, value.stride()
            if sizes is not None and 0 < len(strides) < 3:
                sizes.append(shape[0])
                shape = shape[1:]
                if strides[0] == 1 and len(strides) == 2 and strides[1] > 1:  # the tokens are the minor axis
                    sizes.append(strides[1])
                    strides = 1, None  # type: ignore[assignment]
            key += torch.Tensor, value.dtype, value.device, shape, strides
            tensors.append(value)
        elif isinstance(value, tuple):
            key.append(kind)
            flatten(value, key, None if kind in _FIXED else sizes, tensors)
        elif hasattr(kind, "__dataclass_fields__"):
            key.append(kind)
            flatten(value.__dict__.values(), key, None if kind in _FIXED else sizes, tensors)
        elif isinstance(value, str | int | float):
            value = plain(value)
            key += type(value), value  # or 1 would pass for True
        else:
            raise TypeError(f"A {kind.__name__} cannot be an argument of a launch script")
    key.append(...)


def _unflatten(key: Iterator[Any], tensor: Callable[..., torch.Tensor]) -> list[Any]:
    values: list[Any] = []
    while (entry := next(key)) is not ...:
        if entry is torch.Tensor:
            values.append(tensor(next(key), next(key), next(key), next(key)))
        elif not isinstance(entry, type):
            values.append(entry)
        elif entry in (str, int, float):
            values.append(next(key))
        elif issubclass(entry, tuple):
            values.append(tuple.__new__(entry, _unflatten(key, tensor)))
        else:
            built: Any = object.__new__(entry)  # it was checked when it was first built
            values.append(built)
            vars(built).update(zip([field.name for field in fields(built)], _unflatten(key, tensor), strict=True))
    return values
