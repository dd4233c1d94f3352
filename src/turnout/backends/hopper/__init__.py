"""Gluon kernels for Hopper (SM90)."""

from .. import Layer
from . import streamed, tiled
from .limits import decline  # noqa: F401
from .tiled import grouped_mm  # noqa: F401


def forward(layer: Layer) -> None:
    (streamed if streamed.suits(layer) else tiled).forward(layer)


def scratch_bytes(layer: Layer) -> int:
    return (streamed if streamed.suits(layer) else tiled).scratch_bytes(layer)
