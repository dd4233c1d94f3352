"""Gluon kernels for Hopper (SM90)."""

import triton

from ... import Layer
from .. import streamed
from . import tiled
from .limits import decline
from .tiled import grouped_mm

# Gluon changes between releases, and a kernel that does not compile would only say so in the middle of a call.
if not triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9.")):
    raise ImportError(f"its kernels are written for Triton 3.6 to 3.9, and this is {triton.__version__}")


def forward(layer: Layer) -> None:
    (streamed if streamed.suits(layer) else tiled).forward(layer)


def scratch_bytes(layer: Layer) -> int:
    return (streamed if streamed.suits(layer) else tiled).scratch_bytes(layer)
