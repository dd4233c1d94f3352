"""The formats that this backend runs. Each is a module with the members of `TritonLoops`."""

from typing import Any, Protocol

import torch

from ....weights import Weight
from ... import Layer, Matmul, Numerics
from . import dense, fp8_block, int4, int4_packed, mxfp4, mxfp4_packed, nvfp4, nvfp4_packed
from .matrix import WeightLayout


class TritonLoops(Protocol):
    def decline(self, weight: Weight, x: torch.dtype) -> str | None: ...

    def numerics(self, work: Layer | Matmul) -> Numerics: ...

    def layout_of(self, weight: Weight) -> WeightLayout: ...

    def tile_kind(self, weight: Weight, x: torch.dtype, scaled: bool, native_fp8: bool) -> str:
        """A key of `tiles.KINDS`, for rows of that dtype, with or without scales."""

    input_order: Any
    """A device function of TILE: the order in which `accumulate` wants a step's inputs."""

    accumulate: Any
    """A device function that adds one step's product to the sums [outputs, tokens], without the global scale.

    `least` is the first output. With None, what `load` gives is multiplied.
    """

    load: Any
    """A device function: the values of some outputs, for WIDTH inputs from a multiple of that, without the
    global scale. `least` is the first output, if the outputs are a run that starts at a multiple of its length."""


FORMATS: dict[str, TritonLoops] = {
    "dense": dense,
    "fp8_block": fp8_block,
    "mxfp4": mxfp4,
    "mxfp4_packed": mxfp4_packed,
    "nvfp4": nvfp4,
    "nvfp4_packed": nvfp4_packed,
    "int4": int4,
    "int4_packed": int4_packed,
}
