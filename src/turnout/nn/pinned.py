"""A module with tensors whose dtype is part of their meaning."""

from collections.abc import Callable
from typing import Any, Self

import torch

from ..errors import bad_type
from .members import tensor_of


class PinnedDtypes(torch.nn.Module):
    """`to(dtype)`, `half()`, `type()` and the like would cast codes and round scales. Here they only move those."""

    _pinned: dict[str, torch.dtype]  # by the tensors' names

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        pinned = [getattr(self, name) for name in self._pinned]

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is each for each in pinned):
                return fn(tensor)
            trial = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            if trial.dtype != tensor.dtype:
                return tensor.to(trial.device)
            moved = fn(tensor)
            return moved if moved.stride() == tensor.stride() else moved.contiguous()  # undoes a memory format

        return super()._apply(convert, recurse)

    def pins(self, name: str) -> bool:
        return name in self._pinned

    def _checked(self, name: str) -> Any:
        """The tensor of that name. Mixed-precision wrappers and loops over `parameters()` cast without asking us."""
        tensor, dtype = tensor_of(self, name), self._pinned.get(name)
        if dtype is None or tensor is None or tensor.dtype == dtype:
            return tensor
        if tensor.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16):  # which loses nothing
            return tensor
        raise bad_type(name, f"dtype {dtype}, as a cast damages it", tensor.dtype)
