"""MXFP4 in strips. `scale` is bytes [E, strips, granules + 1, 32]: a line for each granule, and one more.

Codes decode to their value times 2^-126, and the scale bytes undo this: each row's are raised until the largest is
254. The last line starts with each of the 16 rows' exponent, for the factor that its finished sum takes; 254 is NaN.
"""

import torch

from . import mxfp4, strips
from .parts import Parts

SUFFIXES, FP8_PRECISIONS = mxfp4.SUFFIXES, mxfp4.FP8_PRECISIONS
BIT_PLACES = (  # of the magnitude's three bits, and of the sign
    ((0, 1, 2, 9), (16, 17, 18, 25)),
    ((4, 5, 6, 13), (20, 21, 22, 29)),
    ((10, 11, 12, 19), (26, 27, 28, 3)),
    ((14, 7, 8, 15), (30, 23, 24, 31)),
)
FOLDED = 253  # a scale is stored as this, plus itself, less its row's exponent

shape = strips.shape


def wrap(parts: Parts) -> Parts:
    lines = parts.data.shape[-2] + 1 if isinstance(parts.data, torch.Tensor) and parts.data.ndim > 1 else "lines"
    return strips.wrap(parts, lines, (torch.uint8,))


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return mxfp4.decode(unpack(parts), dtype)


def can_pack(parts: Parts) -> bool:
    return strips.fits(mxfp4.shape(parts.data))


def pack(parts: Parts) -> Parts:
    assert parts.scale is not None
    exponent = parts.scale.amax(2, keepdim=True).clamp(min=2) - 1  # the factor stays a normal number
    last = torch.nn.functional.pad(exponent.unflatten(1, (-1, strips.STRIP)).mT, (0, 32 - strips.STRIP))
    scale = torch.cat((strips.to_lines(parts.scale - exponent + FOLDED), last), 2)
    return Parts(strips.pack_codes(parts.data, BIT_PLACES), scale)


def unpack(parts: Parts) -> Parts:
    assert parts.scale is not None
    exponent = parts.scale[:, :, -1, : strips.STRIP].flatten(1)[..., None]
    scale = strips.from_lines(parts.scale[:, :, :-1]) - FOLDED + exponent
    return Parts(strips.unpack_codes(parts.data, BIT_PLACES), scale)
