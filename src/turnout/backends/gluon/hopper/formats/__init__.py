"""The formats that this backend runs, and the loop that multiplies a tile of each. It has the members of `TileLoop`."""

from typing import Any, Protocol

from .....weights import Rows
from .... import Layer, Matmul, Numerics
from ...operands import Codec
from ...tiled import Crowd
from ...tiled.records import Gemm
from ..pipeline.records import Tiling
from . import dense, fp8_block, strips


class TileLoop(Protocol):
    """The loops of `dgrad` have all but `numerics`."""

    def numerics(self, work: Layer | Matmul, narrow: bool) -> Numerics: ...

    def tiling(self, crowd: Crowd, gemms: tuple[Gemm, ...], codec: Codec) -> Tiling: ...

    def describe(self, rows: Rows, outputs: int, tiling: Tiling) -> Any:
        """The TMA descriptor of one half of a tile."""

    allocate: Any
    """A device function: the ring's stages for the weights and for their scales."""

    load_scales: Any
    """A device function that starts the copy of one step's scales, or None."""

    multiply: Any
    """A device function: a warpgroup's sums over a whole tile."""


LOOPS: dict[str, TileLoop] = {
    "dense": dense,
    "fp8_block": fp8_block,
    "mxfp4_packed": strips,
    "nvfp4_packed": strips,
    "int4_packed": strips,
}
