"""E4M3 codes, times one fp32 scale for each block of outputs x inputs. Blocks at the edges may be partial.

A scale for each output is a block of (1, inputs), and one for the whole matrix is a block of its size.
"""

import torch

from ..errors import check_tensor
from . import dense
from .parts import INPUTS, OUTPUTS, Block, Parts, check_block, cut_blocks, spread

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCK = (128, 128)
SUFFIXES = {"data": "", "scale": "_scale_inv"}
FP8_PRECISIONS: tuple[str, ...] = ("fast", "fp8")

shape, as_saved = dense.shape, dense.as_saved


def wrap(parts: Parts) -> Parts:
    data = parts.data
    check_tensor("data", data, ("E", "out", "in"), (FP8,))
    experts, outputs, inputs = size = shape(data)
    block = check_block(parts.block, size, BLOCK)
    blocks = (experts, -(-outputs // block[0]), -(-inputs // block[1]))
    check_tensor("scale", parts.scale, blocks, (torch.float32,), data.device)
    return Parts(data, parts.scale, block=block)


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    assert parts.scale is not None and parts.block is not None
    (_, outputs, inputs), (height, width) = shape(parts.data), parts.block
    scale = spread(spread(parts.scale, OUTPUTS, height, outputs), INPUTS, width, inputs)
    return (parts.data.to(torch.promote_types(dtype, torch.float32)) * scale).to(dtype)


def encode(
    values: torch.Tensor, block: Block | None, zero_point: bool = False, scale_dtype: torch.dtype = torch.float32
) -> Parts:
    """Each block's largest magnitude becomes the largest code. A block of zeros gets the scale 1."""
    _, outputs, inputs = size = shape(values)
    block = check_block(block, size, BLOCK)
    height, width = min(block[0], outputs), min(block[1], inputs)
    padded = torch.nn.functional.pad(values.float(), (0, -inputs % width, 0, -outputs % height))
    blocks = padded.unflatten(2, (-1, width)).unflatten(1, (-1, height))
    largest = blocks.abs().amax((2, 4), keepdim=True)
    scale = (largest / LARGEST).clamp(min=torch.finfo(torch.float32).tiny).masked_fill(largest == 0, 1)
    codes = (blocks / scale).clamp(-LARGEST, LARGEST).to(FP8)
    return Parts(codes.reshape(padded.shape)[:, :outputs, :inputs], scale[:, :, 0, :, 0], block=block)


def random(values: torch.Tensor, block: Block | None, generator: torch.Generator | None, size: float = 0) -> Parts:
    """`size` replaces the usual one. The scales differ, so that reading the wrong one shows."""
    experts, outputs, inputs = shape(values)
    block, size, deviation = check_block(block, shape(values), BLOCK), size or inputs**-0.5, 64.0
    codes = values.new_empty(values.shape, dtype=FP8)
    for matrix in () if codes.is_meta else codes:
        drawn = torch.empty_like(matrix, dtype=torch.float32).normal_(0, deviation, generator=generator)
        matrix.copy_(drawn.clamp_(-LARGEST, LARGEST))
    scale = values.new_empty(experts, -(-outputs // block[0]), -(-inputs // block[1]), dtype=torch.float32)
    return Parts(
        codes, scale.uniform_(0.4 * size / deviation, 1.5 * size / deviation, generator=generator), block=block
    )


def cut(parts: Parts, axis: int, span: slice, edge: int) -> Parts:
    assert parts.scale is not None and parts.block is not None
    data, (height, width) = dense.cut(parts, axis, span, edge).data, parts.block
    if axis == OUTPUTS:
        scale, height = cut_blocks(parts.scale, axis, height, span, edge)
    elif width >= parts.data.shape[INPUTS]:
        scale = parts.scale
    else:
        scale, width = cut_blocks(parts.scale, axis, width, span, edge)
    return Parts(data, scale, block=(height, width))


def cut_steps(parts: Parts, axis: int) -> tuple[int, ...]:
    assert parts.block is not None
    is_by_row = parts.block != BLOCK and parts.block[1] >= parts.data.shape[INPUTS]
    return 128 if is_by_row else parts.block[axis - 1], 64, 32, 16, 1
