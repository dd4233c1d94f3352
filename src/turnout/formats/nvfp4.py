"""NVFP4: E2M1 codes, times an E4M3 scale for each 16 inputs, times an fp32 global scale.

Checkpoints have a global scale for each matrix. Here each output has one, so gate and up keep theirs in one weight.
"""

import torch

from ..errors import check_tensor
from . import dense, nibbles
from .fp8_block import FP8, LARGEST
from .parts import Block, Parts, check_no_block

GROUP = 16
SUFFIXES = {"data": "_packed", "scale": "_scale", "global_scale": "_global_scale"}
FP8_PRECISIONS: tuple[str, ...] = ()

shape, as_saved = nibbles.shape, dense.as_saved


def wrap(parts: Parts) -> Parts:
    check_no_block(parts.block, "NVFP4")
    data, factor = nibbles.wrap_codes(parts.data, GROUP), parts.global_scale
    experts, outputs, inputs = shape(data)
    check_tensor("scale", parts.scale, (experts, outputs, inputs // GROUP), (FP8,), data.device)
    if isinstance(factor, torch.Tensor) and factor.shape == (experts,):
        factor = factor[:, None].expand(experts, outputs)
    check_tensor("global_scale", factor, (experts, outputs), (torch.float32,), data.device)
    return Parts(data, parts.scale, global_scale=factor)


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    assert parts.scale is not None and parts.global_scale is not None
    groups = nibbles.decode_e2m1(parts.data, dtype).unflatten(2, (-1, GROUP))
    exact = (groups * parts.scale.to(groups.dtype)[..., None]).flatten(2)
    return (exact * parts.global_scale[..., None]).to(dtype)


def encode(values: torch.Tensor, block: Block | None, zero_point: bool, scale_dtype: torch.dtype) -> Parts:
    """The global scale is a power of two, so that files which divide by its reciprocal hold the same values.

    A group's scale is rounded up, so that it clips nothing. That of a group which is not finite is NaN.
    """
    check_no_block(block, "NVFP4")
    nibbles.check_inputs(values, GROUP, "NVFP4")
    groups = values.float().unflatten(2, (-1, GROUP))
    wanted = groups.abs().amax(3) / nibbles.E2M1[-1]
    largest = wanted.nan_to_num(0, 0).amax((1, 2), keepdim=True)
    factor = (largest / LARGEST).log2().ceil().clamp(min=-100).exp2()
    nearest = (wanted / factor).clamp(max=LARGEST).to(FP8)
    is_low = (nearest.float() * factor < wanted) & (nearest.float() < LARGEST)
    scale = (nearest.view(torch.uint8) + is_low).masked_fill(~wanted.isfinite(), 0x7F).view(FP8)
    step = (scale.float() * factor)[..., None]
    codes = nibbles.encode_e2m1((groups / step.where(step != 0, 1)).flatten(2))
    return Parts(codes, scale, global_scale=factor[..., 0].expand(values.shape[:2]))


def random(values: torch.Tensor, block: Block | None, generator: torch.Generator | None) -> Parts:
    experts, outputs, inputs = values.shape
    codes, size = nibbles.random_codes(values, generator), inputs**-0.5 / 400
    scale = codes.new_empty(experts, outputs, inputs // GROUP).random_(0x68, 0x78, generator=generator)  # 64 to 240
    factor = values.new_empty(experts, outputs, dtype=torch.float32).uniform_(size / 2, size, generator=generator)
    return Parts(codes, scale.view(FP8), global_scale=factor, block=block)


def cut(parts: Parts, axis: int, span: slice, edge: int) -> Parts:
    return nibbles.cut_groups(parts, axis, span, GROUP)


def cut_steps(parts: Parts, axis: int) -> tuple[int, ...]:
    return nibbles.cut_steps(parts, axis, GROUP)
