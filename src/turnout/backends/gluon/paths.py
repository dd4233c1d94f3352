"""A layer is streamed if it has few tokens, and otherwise goes to a backend's tiled kernel."""

from .. import Layer
from . import streamed, tiled
from .tiled import TiledKernel


def forward(kernel: TiledKernel, layer: Layer) -> None:
    if streamed.suits(layer):
        streamed.forward(layer)
    else:
        tiled.forward(kernel, layer)


def takes_shared(kernel: TiledKernel, layer: Layer) -> str | None:
    return streamed.takes_shared(layer) if streamed.suits(layer) else tiled.takes_shared(kernel, layer)


def scratch_bytes(kernel: TiledKernel, layer: Layer) -> int:
    return streamed.scratch_bytes(layer) if streamed.suits(layer) else tiled.scratch_bytes(kernel, layer)
