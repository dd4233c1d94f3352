"""Tile sizes for the two GEMMs of training: a pure function of the weights' sizes and of the GPU, and not of T."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...device import Gpu
from .. import Term
from ..common.padding import power_of_two


@dataclass(frozen=True)
class Block:
    """A tile of the result, and how its sum is stepped through."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # with no stated budget, ptxas may spill to fit one more program on an SM


LOW_RANK = 64  # up to this side a product is bound by memory, and wants many small programs

# By kind, and by capability where that has a tile of its own. Decoding does not overlap with a program's own
# products, so quantised tiles are small enough for two programs to share an SM.
TRANSPOSED = {
    "shrink": Block(128, LOW_RANK, 64, 4, 4),
    "expand": Block(64, 128, LOW_RANK, 4, 1),
    "small": Block(64, 128, 16, 4, 2),
    "dense": Block(128, 128, 32, 8, 4),
    "quantised": Block(128, 128, 32, 8, 3),
    ("dense", 90): Block(128, 256, 64, 8, 4),
    ("quantised", 90): Block(128, 128, 64, 4, 3),
}
# Routes are loaded first and rows through them, and each of the two gets half of the stages.
OUTER = {
    "narrow": Block(128, LOW_RANK, 64, 4, 5, registers=255),
    "small": Block(64, 64, 16, 4, 3),
    "dense": Block(128, 128, 32, 8, 5),
    ("narrow", 90): Block(256, LOW_RANK, 32, 4, 7),
    ("dense", 90): Block(128, 128, 64, 4, 5),
}


def side_for(size: int) -> int:
    """The least side of a tensor-core operand that covers `size`."""
    return max(16, power_of_two(size))


def transposed_block(terms: tuple[Term, ...], gpu: Gpu | None) -> Block:
    rows, weight = terms[0]
    _, outputs, inputs = weight.shape
    if weight.format != "dense":
        return _look_up(TRANSPOSED, "small" if outputs % 16 or inputs % 16 else "quantised", gpu)
    if rows.dtype == torch.float32 or max(outputs, inputs) % 16:
        kind = "small"
    elif min(outputs, inputs) <= LOW_RANK:
        kind = "shrink" if inputs < outputs else "expand"
    else:
        kind = "small" if min(outputs, inputs) % 16 else "dense"
    block = _look_up(TRANSPOSED, kind, gpu)
    return replace(block, width=min(block.width, side_for(inputs)))


def outer_block(height: int, width: int, dtype: torch.dtype, gpu: Gpu | None) -> Block:
    """Rows that are not a multiple of 16 are loaded a value at a time, which takes many registers."""
    if dtype == torch.float32 or height % 16 or (width > LOW_RANK and width % 16):
        kind = "small"
    else:
        kind = "narrow" if width <= LOW_RANK else "dense"
    block = _look_up(OUTER, kind, gpu)
    return replace(block, width=min(block.width, side_for(width)))


def _look_up(table: dict[Any, Block], kind: str, gpu: Gpu | None) -> Block:
    return table.get((kind, gpu and gpu.capability), table[kind])
