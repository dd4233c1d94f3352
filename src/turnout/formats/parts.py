"""The stored tensors of a weight, and what formats do with them alike."""

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

import torch

from ..errors import bad_value

Shape = tuple[int, int, int]  # experts, outputs, inputs
Block = tuple[int, int]  # the outputs and inputs that share a scale
OUTPUTS, INPUTS = 1, 2  # the axes that a weight is cut along


class Parts(NamedTuple):
    """Experts are the first axis of every tensor."""

    data: torch.Tensor
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    block: Block | None = None

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self._asdict().items() if isinstance(value, torch.Tensor)}

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Parts":
        data, *others, block = self
        return Parts(function(data), *[None if each is None else function(each) for each in others], block)  # type: ignore


def by_expert(convert: Callable[[Parts], Parts], parts: Parts) -> Parts:
    """`convert(parts)`, an expert at a time, as its temporaries may be many times its result."""
    count = len(parts.data)
    if parts.data.is_meta:
        return convert(parts).map(torch.Tensor.contiguous)
    for expert in range(count):
        one = convert(parts.map(lambda tensor, at=expert: tensor[at : at + 1]))  # type: ignore[misc]
        if expert == 0:
            whole = one.map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:]))
        for name, tensor in one.tensors().items():
            getattr(whole, name)[expert] = tensor[0]
    return whole


def check_block(block: object, shape: Shape, default: Block) -> Block:
    """None for a side stands for the whole of that axis."""
    if block is None:
        return default
    if isinstance(block, tuple | list) and len(block) == 2:
        height, width = (
            shape[OUTPUTS] if block[0] is None else block[0],
            shape[INPUTS] if block[1] is None else block[1],
        )
        if isinstance(height, int) and isinstance(width, int) and height > 0 and width > 0:
            return height, width
    raise bad_value("block", "two positive ints, or None for a whole axis", repr(block))


def check_no_block(block: object, format: str) -> None:
    if block is not None:
        raise bad_value("block", f"None for {format} weights", block)


def spread(scale: torch.Tensor, axis: int, side: int, size: int) -> torch.Tensor:
    """From a value for each `side` places along the axis, to one for each of `size` places."""
    return scale.repeat_interleave(min(side, size), axis).narrow(axis, 0, size)


def cut_blocks(scale: torch.Tensor, axis: int, side: int, span: slice, edge: int) -> tuple[torch.Tensor, int]:
    """The scales of a span, and their blocks' side. Blocks shrink until `edge` is on a block's edge."""
    finer = gcd(side, edge)
    picks = [place // side for place in range(span.start, span.stop, finer)]
    return scale[(slice(None),) * axis + (picks,)], finer
