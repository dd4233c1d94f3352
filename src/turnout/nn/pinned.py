"""A module with tensors whose dtype is part of their meaning."""

from collections.abc import Callable, Iterable
from typing import Self

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PinnedDtypes(torch.nn.Module):
    """`to(dtype)`, `half()` and the like would cast FP8 codes and round scales. Here they only move those."""

    def _pinned(self) -> Iterable[torch.Tensor | None]:
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        pinned = list(self._pinned())

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point() and any(tensor is each for each in pinned):
                return fn(tensor.view(_INTEGERS[tensor.itemsize])).view(tensor.dtype)
            return fn(tensor)

        return super()._apply(convert, recurse)
