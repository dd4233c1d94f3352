"""MXFP4: E2M1 codes, times 2^(scale - 127) for each 32 inputs. Scales are bytes [E, out, in / 32]."""

import math

import torch

from ..errors import bad_value, check_tensor
from . import nibbles
from .parts import Block, Parts, check_no_block

GROUP = 32
SCALE_DTYPES = (torch.uint8, torch.int8, torch.float8_e8m0fnu)
SUFFIXES = {"data": "_blocks", "scale": "_scales"}
FP8_PRECISIONS: tuple[str, ...] = ("fp8",)

shape = nibbles.shape


def wrap(parts: Parts) -> Parts:
    data, scale = parts.data, parts.scale
    check_no_block(parts.block, "MXFP4")
    if isinstance(data, torch.Tensor) and data.ndim == 4:  # gpt-oss gives each group an axis
        check_tensor("data", data, ("E", "out", "in/32", GROUP // 2), nibbles.CODE_DTYPES)
        if data.shape[2] > 1 and data.stride(2) != data.stride(3) * GROUP // 2:
            raise bad_value("data", "groups that follow each other in memory", f"strides {data.stride()}")
        data = data.flatten(2)
    data = nibbles.wrap_codes(data, GROUP)
    experts, outputs, inputs = shape(data)
    check_tensor("scale", scale, (experts, outputs, inputs // GROUP), SCALE_DTYPES, data.device)
    assert scale is not None
    return Parts(data, nibbles.as_bytes(scale))


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    assert parts.scale is not None
    groups = nibbles.decode_e2m1(parts.data, dtype).unflatten(2, (-1, GROUP))
    return (groups * parts.scale.view(torch.float8_e8m0fnu).to(groups.dtype)[..., None]).flatten(2).to(dtype)


def encode(values: torch.Tensor, block: Block | None, zero_point: bool, scale_dtype: torch.dtype) -> Parts:
    """Takes the smallest scale that clips nothing. A group that is not finite gets the scale 255, which is NaN."""
    check_no_block(block, "MXFP4")
    nibbles.check_inputs(values, GROUP, "MXFP4")
    groups = values.float().unflatten(2, (-1, GROUP))
    largest = groups.abs().amax(3)
    fraction, exponent = torch.frexp(largest)
    exponent = (exponent - 3 + (fraction > 0.75)).clamp(-127, 126)  # the largest code, 6, is 0.75 x 2^3
    codes = nibbles.encode_e2m1((groups * (127 - exponent << 23).view(torch.float32)[..., None]).flatten(2))
    return Parts(codes, (exponent + 127).masked_fill(~largest.isfinite(), 255).to(torch.uint8))


def random(values: torch.Tensor, block: Block | None, generator: torch.Generator | None) -> Parts:
    experts, outputs, inputs = values.shape
    middle = 127 + round(math.log2(inputs**-0.5 / 4))  # even codes and three scales in a row give a deviation of 4
    codes = nibbles.random_codes(values, generator)
    scale = codes.new_empty(experts, outputs, inputs // GROUP).random_(middle - 1, middle + 2, generator=generator)
    return Parts(codes, scale, block=block)


def as_saved(parts: Parts) -> Parts:
    return parts._replace(data=parts.data.unflatten(2, (-1, GROUP // 2)))


def cut(parts: Parts, axis: int, span: slice, edge: int) -> Parts:
    return nibbles.cut_groups(parts, axis, span, GROUP)


def cut_steps(parts: Parts, axis: int) -> tuple[int, ...]:
    return nibbles.cut_steps(parts, axis, GROUP)
