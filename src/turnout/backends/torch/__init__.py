"""Plain PyTorch in fp32, on any device. It reads expert counts on the host, so a GPU uses it only when asked to."""

from collections.abc import Callable
from typing import Any

from .. import Layer, Matmul
from .layer import forward, scratch_bytes  # noqa: F401
from .matmul import grouped_mm  # noqa: F401
from .routing import route  # noqa: F401
from .sorting import plan  # noqa: F401


def decline(work: Layer | Matmul) -> str | None:
    return None


def replay(function: Callable[..., Any], /, *args: Any) -> Any:
    """There are no launches to make a script of."""
    return function(*args)
