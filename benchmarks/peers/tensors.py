"""Turnout's weights in the terms of other libraries."""

from functools import partial

import torch
from harness import DEVICE

from turnout import Weight
from turnout.formats import nibbles

empty = partial(torch.empty, dtype=torch.bfloat16, device=DEVICE)


def encoding(weight: Weight) -> str:
    """The format, except that FP8 with a scale for each output is "fp8_channel": peers have other kernels for it."""
    return "fp8_channel" if weight.format == "fp8_block" and weight.block == (1, weight.shape[2]) else weight.format


def packed_zero_points(weight: Weight, dtype: torch.dtype) -> torch.Tensor | None:
    """[E, words, groups]. Each word holds those of consecutive outputs, the first in its lowest four bits."""
    if weight.zero_point is None:
        return None
    pairs = nibbles.join(weight.zero_point.mT)
    return pairs.flatten().view(dtype).view(*pairs.shape[:2], -1).mT.contiguous()


def scale_of_each_expert(weight: Weight) -> torch.Tensor:
    """NVFP4's global scales, [E]. `make_layer` gives all of an expert's outputs the same one."""
    return weight.global_scale[:, 0].contiguous()
