"""INT4 in strips. For each 128 inputs, `scale` has a line for each group, and then one of zero points if there are any.

A group that is wider is repeated. A row's two bytes of zero points hold a nibble for each of those groups.
Each row's scales are raised by a power of two, which `global_scale` undoes, so that fp16 can hold its weights.
"""

import torch
import torch.nn.functional as F

from ..errors import bad_value, check_type
from . import int4, strips
from .parts import INPUTS, Parts, spread

STEP = 128
SCALE_DTYPES = (torch.bfloat16, torch.float16)
SUFFIXES = {"data": "_packed", "scale": "_scale", "global_scale": "_global_scale"}
FP8_PRECISIONS = int4.FP8_PRECISIONS
BIT_PLACES = tuple((tuple(range(at, at + 4)), tuple(range(at + 16, at + 20))) for at in range(0, 16, 4))

shape = strips.shape


def wrap(parts: Parts) -> Parts:
    check_type("global_scale", parts.global_scale, torch.Tensor)
    check_type("block", parts.block, tuple)
    parts = strips.wrap(parts, "lines", SCALE_DTYPES)
    assert parts.scale is not None
    steps, groups = _steps(parts), groups_per_step(parts)
    if parts.scale.shape[2] not in (steps * groups, steps * (groups + 1)):
        raise bad_value("scale", f"what `prepare` makes for the block {parts.block}", list(parts.scale.shape))
    return parts


def _steps(parts: Parts) -> int:
    return -(-shape(parts.data)[INPUTS] // STEP)


def groups_per_step(parts: Parts) -> int:
    assert parts.block is not None
    return STEP // parts.block[1] if parts.block[1] < shape(parts.data)[INPUTS] and parts.block[1] < STEP else 1


def lines_per_step(parts: Parts) -> int:
    assert parts.scale is not None
    return parts.scale.shape[2] // _steps(parts)


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return int4.decode(unpack(parts), dtype)


def can_pack(parts: Parts) -> bool:
    assert parts.scale is not None and parts.block is not None
    group = parts.block[1]
    is_regular = parts.scale.shape[2] == 1 or STEP % group == 0 or group % STEP == 0
    return strips.fits(int4.shape(parts.data)) and is_regular and parts.scale.dtype in SCALE_DTYPES


def pack(parts: Parts) -> Parts:
    assert parts.scale is not None and parts.block is not None
    packed = Parts(strips.pack_codes(parts.data, BIT_PLACES), block=parts.block)
    steps, groups, repeats = _steps(packed), groups_per_step(packed), -(-parts.block[1] // STEP)

    def by_step(values: torch.Tensor) -> torch.Tensor:
        repeated = spread(F.pad(values, (0, steps * groups)), INPUTS, repeats, steps * groups)
        return repeated.unflatten(2, (steps, groups))

    largest = parts.scale.float().abs().nan_to_num(0, 0).amax(2, keepdim=True)
    factor = (127 + torch.frexp(largest).exponent.sub(5).clamp(-100, 0) << 23).view(torch.float32)
    words = by_step((parts.scale.float() / factor).to(parts.scale.dtype).view(torch.int16))
    if parts.zero_point is not None:
        places = 4 * torch.arange(groups, device=words.device)
        zeros = (by_step(parts.zero_point & 15).long() << places).sum(3, keepdim=True)
        words = torch.cat((words, zeros.to(torch.int16)), 3)
    scale = strips.to_lines(words.flatten(2)).contiguous().view(parts.scale.dtype)
    return packed._replace(scale=scale, global_scale=factor[..., 0])


def unpack(parts: Parts) -> Parts:
    assert parts.scale is not None and parts.global_scale is not None and parts.block is not None
    group, groups = parts.block[1], groups_per_step(parts)
    words = strips.from_lines(parts.scale.view(torch.int16)).unflatten(2, (_steps(parts), -1))

    def by_group(values: torch.Tensor) -> torch.Tensor:
        return values.flatten(2)[..., :: -(-group // STEP)][..., : -(-shape(parts.data)[INPUTS] // group)]

    scale = by_group(words[..., :groups]).view(parts.scale.dtype).float() * parts.global_scale[..., None]
    zero = None
    if words.shape[3] > groups:
        zero = by_group(words[..., groups:] >> 4 * torch.arange(groups, device=words.device) & 15).to(torch.uint8)
    return Parts(strips.unpack_codes(parts.data, BIT_PLACES), scale.to(parts.scale.dtype), zero, block=parts.block)
