"""Holds back the experts' part of `load_state_dict` until the whole load is known to succeed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from .members import has_hooks_after_loading

_waiting: ContextVar[list[Callable[[], None]] | None] = ContextVar("waiting", default=None)


@contextmanager
def all_or_nothing(model: torch.nn.Module) -> Iterator[None]:
    """PyTorch copies each tensor as it comes to it, and raises at the end. In here, no expert changes until then."""
    if any(map(has_hooks_after_loading, model.modules())):  # they must see the new weights
        yield
        return
    writes: list[Callable[[], None]] = []
    token = _waiting.set(writes)
    try:
        yield
    finally:
        _waiting.reset(token)
    for write in writes:
        write()


def once_all_fits(*writes: Callable[[], None]) -> None:
    if (waiting := _waiting.get()) is not None:
        waiting.extend(writes)
        return
    for write in writes:
        write()
