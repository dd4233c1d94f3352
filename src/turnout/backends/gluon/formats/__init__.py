"""Each format's decoder, which every Gluon kernel shares. A module has the members of `Decoder`."""

from typing import Any, Protocol

import torch

from ....weights import Weight
from ..operands import Codec
from . import dense, fp8_block, int4_packed, mxfp4_packed, nvfp4_packed


class Decoder(Protocol):
    def codec(self, weight: Weight, dtype: torch.dtype) -> Codec | None:
        """For decoding to `dtype`. None if the weight's blocks are not ones that it takes."""

    BLOCKS: str
    """Which blocks those are."""

    load_item: Any
    """A device function: for each item, two granules of the 16 rows from `output` on, then their scales.

    Nothing is computed from what is loaded, so a loop can load a turn ahead and not stall.
    """

    decode: Any
    """A device function, from granule INDEX of 128 inputs and their scales to values [items, 16, 64]."""

    row_factor: Any
    """A device function that loads what `as_factor` takes. It is called only if the codec has `row_factors`."""


DECODERS: dict[str, Decoder] = {
    "dense": dense,
    "fp8_block": fp8_block,
    "mxfp4_packed": mxfp4_packed,
    "nvfp4_packed": nvfp4_packed,
    "int4_packed": int4_packed,
}


def codec_of(weight: Weight, dtype: torch.dtype) -> Codec:
    """Of a weight that the backend has not declined."""
    codec = DECODERS[weight.format].codec(weight, dtype)
    assert codec is not None
    return codec
