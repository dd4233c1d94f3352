"""E4M3 codes, times one fp32 scale for each block of outputs x inputs. Blocks at the edges may be partial."""

import torch

from ..errors import bad_value, check_tensor
from .dense import shape

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCK = (128, 128)


def check_block(block: tuple[int, int] | None) -> tuple[int, int]:
    if block is None:
        return BLOCK
    if not isinstance(block, tuple | list) or len(block) != 2 or not all(isinstance(n, int) and n > 0 for n in block):
        raise bad_value("block", "two positive ints", repr(block))
    return block[0], block[1]


def wrap(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None
) -> tuple[torch.Tensor, torch.Tensor | None, tuple[int, int]]:
    check_tensor("data", data, ("E", "out", "in"), (FP8,))
    block = check_block(block)
    experts, outputs, inputs = shape(data)
    blocks = (experts, -(-outputs // block[0]), -(-inputs // block[1]))
    check_tensor("scale", scale, blocks, (torch.float32,), data.device)
    return data, scale, block


def decode(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None, dtype: torch.dtype
) -> torch.Tensor:
    assert scale is not None and block is not None
    _, outputs, inputs = shape(data)
    exact = torch.promote_types(dtype, torch.float32)
    spread = scale.repeat_interleave(block[0], 1)[:, :outputs].repeat_interleave(block[1], 2)[:, :, :inputs]
    return (data.to(exact) * spread).to(dtype)


def encode(values: torch.Tensor, block: tuple[int, int] | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's largest magnitude becomes the largest code. A block of zeros gets the scale 1."""
    height, width = check_block(block)
    _, outputs, inputs = shape(values)
    padded = torch.nn.functional.pad(values.float(), (0, -inputs % width, 0, -outputs % height))
    blocks = padded.unflatten(2, (-1, width)).unflatten(1, (-1, height))
    largest = blocks.abs().amax((2, 4), keepdim=True)
    scale = (largest / LARGEST).clamp(min=torch.finfo(torch.float32).tiny).masked_fill(largest == 0, 1)
    codes = (blocks / scale).clamp(-LARGEST, LARGEST).to(FP8)
    return codes.reshape(padded.shape)[:, :outputs, :inputs], scale[:, :, 0, :, 0]
