"""Sizes that remember how they were computed, and what was asked about them.

Code that runs on these takes the branches of one real call. Its arithmetic comes out as Python source, and each answer
that it acted on as a guard. Wherever a size is used in a way not foreseen here, the guard is its exact value.
"""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

Guards = dict[str, Any]  # expressions, in the order in which they were first asked, and their values


def _arithmetic(function: Callable[[Any, Any], Any], sign: str, reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> "Symbol":
        left, right = (other, self) if reflected else (self, other)
        value = function(value_of(left), value_of(right))
        return Symbol(value, f"({source_of(left)} {sign} {source_of(right)})", self.guards)

    return method


def _comparison(function: Callable[[Any, Any], bool], sign: str) -> Any:
    compare = _arithmetic(function, sign)
    return lambda self, other: (
        compare(self, other).guard() if isinstance(other, Symbol | int | float) else NotImplemented
    )


class Symbol:
    """Not an int, or C code could read its value with no guard."""

    def __init__(self, value: Any, source: str, guards: Guards) -> None:
        self.value, self.source, self.guards = value, source, guards

    def guard(self) -> Any:
        """Its value, on which the caller may now rely."""
        return self.guards.setdefault(self.source, self.value)

    def bit_length(self) -> int:
        return Symbol(self.value.bit_length(), f"{self.source}.bit_length()", self.guards).guard()

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "Symbol":
        return Symbol(-self.value, f"(-{self.source})", self.guards)

    def __hash__(self) -> int:
        return hash(self.guard())

    def __str__(self) -> str:
        return str(self.value)

    __index__ = guard
    __add__, __radd__ = _arithmetic(operator.add, "+"), _arithmetic(operator.add, "+", True)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-"), _arithmetic(operator.sub, "-", True)
    __mul__, __rmul__ = _arithmetic(operator.mul, "*"), _arithmetic(operator.mul, "*", True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//"), _arithmetic(operator.floordiv, "//", True)
    __truediv__, __mod__ = _arithmetic(operator.truediv, "/"), _arithmetic(operator.mod, "%")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")


def value_of(number: Any) -> Any:
    return number.value if isinstance(number, Symbol) else number


def source_of(number: Any) -> str:
    return number.source if isinstance(number, Symbol) else repr(number)


def _values(numbers: Sequence[Any]) -> list[int]:
    return [value_of(number) for number in numbers]


def _passed_on(name: str) -> Any:
    return property(lambda self: getattr(self.example, name))


class SymbolicTensor(torch.Tensor):
    """A meta tensor whose sizes and strides may be symbols. What it allocates, and most views of it, are stand-ins."""

    example: torch.Tensor
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    owner: "SymbolicTensor | None"  # of its memory, if it is a view

    dtype, device, itemsize, ndim = map(_passed_on, ("dtype", "device", "itemsize", "ndim"))
    data_ptr, untyped_storage = map(_passed_on, ("data_ptr", "untyped_storage"))
    is_contiguous = _passed_on("is_contiguous")  # it is the same for all sizes over 1

    @classmethod
    def of(
        cls, example: torch.Tensor, sizes: Any, strides: Any, owner: "SymbolicTensor | None" = None
    ) -> "SymbolicTensor":
        made = example.as_subclass(cls)
        made.example, made.sizes, made.strides, made.owner = example, tuple(sizes), tuple(strides), owner
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_guarded(args), **{name: _guarded(value) for name, value in (kwargs or {}).items()})

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self.sizes

    def stride(self, axis: int | None = None) -> Any:  # type: ignore[override]
        return self.strides if axis is None else self.strides[axis]

    def numel(self) -> Any:
        return prod(self.sizes)

    def contiguous(self) -> torch.Tensor:  # type: ignore[override]
        return self if self.is_contiguous() else super().contiguous()

    def new_empty(self, *sizes: Any, dtype: torch.dtype | None = None) -> "SymbolicTensor":  # type: ignore[override]
        sizes = sizes[0] if isinstance(sizes[0], tuple | list) else sizes  # type: ignore[assignment]
        return self.new_empty_strided(sizes, [prod(sizes[axis + 1 :]) for axis in range(len(sizes))], dtype=dtype)

    def new_empty_strided(self, sizes: Any, strides: Any, dtype: Any = None) -> "SymbolicTensor":  # type: ignore[override]
        return self.of(self.example.new_empty_strided(_values(sizes), _values(strides), dtype=dtype), sizes, strides)

    def as_strided(self, sizes: Any, strides: Any) -> "SymbolicTensor":  # type: ignore[override]
        example = self.example.as_strided(_values(sizes), _values(strides))
        return self.of(example, sizes, strides, self if self.owner is None else self.owner)

    def view(self, *how: Any) -> torch.Tensor:  # type: ignore[override]
        if how == (-1,) and self.is_contiguous():
            return self.as_strided([self.numel()], [1])
        if isinstance(how[0], torch.dtype) and (self.ndim > 1 or how[0].itemsize == self.itemsize):
            return self._with_same_rows(self.example.view(*how))
        return super().view(*how)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, tuple) and index[0] == slice(None):
            return self._with_same_rows(self.example[index])
        return super().__getitem__(index)

    def _with_same_rows(self, view: torch.Tensor) -> "SymbolicTensor":
        """A view along the other axes. Their sizes, and every stride, are taken as they are."""
        keeps_strides = view.stride() == self.example.stride() and view.data_ptr() == self.data_ptr()
        _guarded(self.sizes[1:] if keeps_strides else (self.sizes[1:], self.strides))
        sizes, strides = (self.sizes[0], *view.shape[1:]), self.strides if keeps_strides else view.stride()
        return self.of(view, sizes, strides, self if self.owner is None else self.owner)


def _guarded(value: Any) -> Any:
    if isinstance(value, SymbolicTensor):
        _guarded((value.sizes, value.strides, () if value.owner is None else value.owner))
        return value.example
    if isinstance(value, tuple | list):
        return tuple(map(_guarded, value))
    return value.guard() if isinstance(value, Symbol) else value
