"""MXFP4 to floating point, exactly: subnormals and -0 are kept, overflow is infinite, and scale 255 is NaN."""

import torch
import triton
import triton.language as tl

from ...formats.mxfp4 import GROUP, shape
from ...weights import Weight
from ..common.launch import launch

_GROUPS_PER_PROGRAM = 64


@triton.jit
def dequantize_groups(
    data: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    scale_strides: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, group = place // groups, place % groups
    expert, output, inside = row // outputs, row % outputs, row < rows
    column = group * 16 + tl.arange(0, 16)[None, :]
    pairs = tl.load(data + expert * strides[0] + output * strides[1] + column * strides[2], inside, 0).to(tl.int32)
    at = expert * scale_strides[0] + output * scale_strides[1] + group * scale_strides[2]
    exponent = tl.load(scale + at, inside, 0).to(tl.int32)

    # At the top and bottom of fp32's exponent, a code reads as its value times 2^-126.
    codes = tl.interleave(pairs & 15, pairs >> 4)
    values = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    factor = tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 1 << 22)).to(tl.float32, bitcast=True)
    tl.store(out + place * 32 + tl.arange(0, 32)[None, :], values * factor, inside)


def dequantize(weight: Weight, out: torch.Tensor) -> bool:
    return False


def dequantize_mxfp4(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values [E, out, in] of codes [E, out, in/2] and scales [E, out, in/32], both uint8 with any strides."""
    experts, outputs, inputs = shape(data)
    out = data.new_empty((experts, outputs, inputs), dtype=dtype)
    rows, groups = experts * outputs, inputs // GROUP
    programs = -(-rows * groups // _GROUPS_PER_PROGRAM)
    arguments = data, data.stride(), scale, scale.stride(), out, rows, outputs, groups, _GROUPS_PER_PROGRAM
    launch(dequantize_groups, programs, *arguments, num_warps=4)
    return out
