"""INT4: (code - zero point) x scale, with unsigned codes, and a scale and a zero point for each group of inputs.

Scales are floats [E, out, groups] of either sign. Zero points are bytes of that shape, from 0 to 15; without them, 8.
"""

import torch

from ..errors import bad_value, check_tensor
from . import dense, nibbles
from .parts import INPUTS, OUTPUTS, Block, Parts, Shape, check_block, cut_blocks, spread

LEAST_GROUP, MIDDLE = 32, 8
BLOCK = (1, 128)
SUFFIXES = {"data": "_packed", "scale": "_scale", "zero_point": "_zero_point"}
FP8_PRECISIONS: tuple[str, ...] = ()

shape, as_saved = nibbles.shape, dense.as_saved


def wrap(parts: Parts) -> Parts:
    """Without a block, the groups are the equal ones that the scales imply."""
    data, scale = nibbles.wrap_codes(parts.data, LEAST_GROUP), parts.scale
    experts, outputs, inputs = size = shape(data)
    check_tensor("scale", scale, (experts, outputs, "groups"), dense.DTYPES, data.device)
    assert scale is not None
    block = _check_block(parts.block, size, (1, max(inputs // max(scale.shape[2], 1), 1)))
    groups = experts, outputs, -(-inputs // block[1])
    check_tensor("scale", scale, groups, dense.DTYPES)
    if parts.zero_point is not None:
        check_tensor("zero_point", parts.zero_point, groups, (torch.uint8,), data.device)
    return Parts(data, scale, parts.zero_point, block=block)


def _check_block(block: Block | None, size: Shape, default: Block) -> Block:
    block = check_block(block, size, default)
    if block[0] != 1 or block[1] % LEAST_GROUP:
        raise bad_value("block", f"(1, a multiple of {LEAST_GROUP}) or (1, None) for INT4 weights", block)
    return block


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    assert parts.scale is not None and parts.block is not None
    codes, group = nibbles.split(parts.data).to(torch.promote_types(dtype, torch.float32)), parts.block[1]
    zero = MIDDLE if parts.zero_point is None else spread(parts.zero_point & 15, INPUTS, group, codes.shape[2])
    return ((codes - zero) * spread(parts.scale, INPUTS, group, codes.shape[2])).to(dtype)


def encode(values: torch.Tensor, block: Block | None, zero_point: bool, scale_dtype: torch.dtype) -> Parts:
    """Scales are rounded up, so that they clip nothing."""
    nibbles.check_inputs(values, LEAST_GROUP, "INT4")
    inputs, block = values.shape[2], _check_block(block, dense.shape(values), BLOCK)
    group = min(block[1], inputs)
    groups = torch.nn.functional.pad(values.float(), (0, -inputs % group)).unflatten(2, (-1, group))
    below, above = -groups.amin(3).clamp(max=0), groups.amax(3).clamp(min=0)
    # A value may lie half a step beyond the last code.
    wanted = (below + above) / 15 if zero_point else torch.maximum(below / 8.5, above / 7.5)
    nearest = wanted.to(scale_dtype)
    scale = nearest.where(nearest >= wanted, nearest.nextafter(nearest.new_full((), torch.inf)))
    step = scale.float().where(scale != 0, 1)
    zero = (below / step).nan_to_num(0).round().clamp(0, 15) if zero_point else torch.full_like(step, MIDDLE)
    codes = ((groups / step[..., None]).nan_to_num(0).round() + zero[..., None]).clamp(0, 15).to(torch.uint8)
    data = nibbles.join(codes.flatten(2)[..., :inputs])
    return Parts(data, scale, zero.to(torch.uint8) if zero_point else None, block=block)


def random(values: torch.Tensor, block: Block | None, generator: torch.Generator | None) -> Parts:
    """With zero points, and scales of both signs."""
    experts, outputs, inputs = values.shape
    block, size = _check_block(block, dense.shape(values), BLOCK), inputs**-0.5 / 6
    codes, groups = nibbles.random_codes(values, generator), (experts, outputs, -(-inputs // block[1]))
    drawn = values.new_empty(groups, dtype=torch.float32).uniform_(-size, size, generator=generator)
    scale = (drawn + drawn.sign() * size / 2).to(torch.float16 if values.dtype == torch.float16 else torch.bfloat16)
    return Parts(codes, scale, codes.new_empty(groups).random_(16, generator=generator), block=block)


def cut(parts: Parts, axis: int, span: slice, edge: int) -> Parts:
    assert parts.scale is not None and parts.block is not None
    if axis == OUTPUTS:
        return parts.map(lambda tensor: tensor[:, span])
    data, group = parts.data[..., span.start // 2 : span.stop // 2], parts.block[1]
    if parts.scale.shape[INPUTS] == 1:
        return parts._replace(data=data)
    scale, finer = cut_blocks(parts.scale, axis, group, span, edge)
    zero = None if parts.zero_point is None else cut_blocks(parts.zero_point, axis, group, span, edge)[0]
    return Parts(data, scale, zero, block=(1, finer))


def cut_steps(parts: Parts, axis: int) -> tuple[int, ...]:
    assert parts.scale is not None and parts.block is not None
    steps = nibbles.cut_steps(parts, axis, LEAST_GROUP)
    has_wide_groups = axis == INPUTS and parts.scale.shape[axis] > 1 and parts.block[1] > steps[0]
    return (parts.block[1], *steps) if has_wide_groups else steps
