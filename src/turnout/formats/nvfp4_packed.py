"""NVFP4 in strips. Codes lie as MXFP4's do, and `scale` has a line for each 32 inputs, padded to four."""

import torch

from ..errors import check_type
from . import nvfp4, strips
from .fp8_block import FP8
from .mxfp4_packed import BIT_PLACES
from .parts import Parts

SUFFIXES, FP8_PRECISIONS = nvfp4.SUFFIXES, nvfp4.FP8_PRECISIONS

shape = strips.shape


def wrap(parts: Parts) -> Parts:
    check_type("global_scale", parts.global_scale, torch.Tensor)
    lines = (
        -(-parts.data.shape[-2] // 2) * 4 if isinstance(parts.data, torch.Tensor) and parts.data.ndim > 1 else "lines"
    )
    return strips.wrap(parts, lines, (FP8,))


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return nvfp4.decode(unpack(parts), dtype)


def can_pack(parts: Parts) -> bool:
    return strips.fits(nvfp4.shape(parts.data))


def pack(parts: Parts) -> Parts:
    assert parts.scale is not None
    scale = torch.nn.functional.pad(parts.scale.view(torch.uint8), (0, -parts.scale.shape[2] % 8))
    return parts._replace(data=strips.pack_codes(parts.data, BIT_PLACES), scale=strips.to_lines(scale).view(FP8))


def unpack(parts: Parts) -> Parts:
    assert parts.scale is not None
    scale = strips.from_lines(parts.scale)[..., : shape(parts.data)[2] // nvfp4.GROUP]
    return parts._replace(data=strips.unpack_codes(parts.data, BIT_PLACES), scale=scale)
