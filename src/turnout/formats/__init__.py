"""Weight formats. Each is a module that answers every question that the host has about it."""

from typing import Protocol

import torch

from . import dense, fp8_block, int4, int4_packed, mxfp4, mxfp4_packed, nvfp4, nvfp4_packed
from .parts import Block, Parts, Shape


class Format(Protocol):
    SUFFIXES: dict[str, str]
    """The fields of `Parts` that it may have, and what follows a projection's name for each in a state dict."""

    FP8_PRECISIONS: tuple[str, ...]
    """Those at which activations may be rounded to FP8 beside it."""

    def wrap(self, parts: Parts) -> Parts:
        """Checks the tensors, and returns views of them in the one form that kernels read."""

    def shape(self, data: torch.Tensor) -> Shape: ...

    def decode(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        """The values [E, out, in], rounded once to `dtype`."""


class StoredFormat(Format, Protocol):
    """One that checkpoints hold."""

    def encode(self, values: torch.Tensor, block: Block | None, zero_point: bool, scale_dtype: torch.dtype) -> Parts:
        """Rounds to nearest, with scales that clip nothing. The last two count only where there is a choice."""

    def random(self, values: torch.Tensor, block: Block | None, generator: torch.Generator | None) -> Parts:
        """Of the shape, type and device of the empty `values`, and about inputs^-0.5 in size."""

    def as_saved(self, parts: Parts) -> Parts:
        """Views in the shapes that a state dict has."""

    def cut(self, parts: Parts, axis: int, span: slice, edge: int) -> Parts:
        """Those outputs or inputs, with exactly their values. `edge` divides where the span starts."""

    def cut_steps(self, parts: Parts, axis: int) -> tuple[int, ...]:
        """The multiples at which to cut: first the best for the kernels, and last the one that is a must."""


class PackedFormat(Format, Protocol):
    """A stored format in the order that the fastest kernels decode: see `strips`."""

    def can_pack(self, parts: Parts) -> bool: ...

    def pack(self, parts: Parts) -> Parts: ...

    def unpack(self, parts: Parts) -> Parts:
        """The exact inverse of `pack`."""


DENSE = "dense"
STORED: dict[str, StoredFormat] = {DENSE: dense, "fp8_block": fp8_block, "mxfp4": mxfp4, "nvfp4": nvfp4, "int4": int4}
PACKED: dict[str, PackedFormat] = {
    "mxfp4_packed": mxfp4_packed,
    "nvfp4_packed": nvfp4_packed,
    "int4_packed": int4_packed,
}
FORMATS: dict[str, Format] = {**STORED, **PACKED}
QUANTIZED = tuple(name for name in STORED if name != DENSE)


def packed_name(format: str) -> str:
    """It is in `PACKED` only if the format has such a form."""
    return f"{format}_packed"


def stored_name(format: str) -> str:
    return format.removesuffix("_packed")
