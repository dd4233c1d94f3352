"""Plain floating-point weights."""

import torch

from ..errors import check_tensor
from .parts import Block, Parts, Shape, check_no_block

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SUFFIXES = {"data": ""}
FP8_PRECISIONS: tuple[str, ...] = ()


def wrap(parts: Parts) -> Parts:
    check_tensor("data", parts.data, ("E", "out", "in"), DTYPES)
    check_no_block(parts.block, "plain")
    return parts


def shape(data: torch.Tensor) -> Shape:
    experts, outputs, inputs = data.shape
    return experts, outputs, inputs


def decode(parts: Parts, dtype: torch.dtype) -> torch.Tensor:
    return parts.data.to(dtype)


def encode(values: torch.Tensor, block: Block | None, zero_point: bool, scale_dtype: torch.dtype) -> Parts:
    return Parts(values, block=block)


def random(values: torch.Tensor, block: Block | None, generator: torch.Generator | None) -> Parts:
    data = values.new_empty(values.shape).normal_(0, values.shape[2] ** -0.5, generator=generator)
    return Parts(data, block=block)


def as_saved(parts: Parts) -> Parts:
    return parts


def cut(parts: Parts, axis: int, span: slice, edge: int) -> Parts:
    return Parts(parts.data[(slice(None),) * axis + (span,)])


def cut_steps(parts: Parts, axis: int) -> tuple[int, ...]:
    return 16, 1
