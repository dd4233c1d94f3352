"""Small operations on tiles, in the forms that compile best."""

import triton
import triton.language as tl

from ..padding import log2


@triton.jit
def fill(target: tl.tensor, size: tl.tensor, value: tl.tensor, TILE: tl.constexpr) -> None:
    """The programs share the work."""
    for first in range(tl.program_id(0) * TILE, size, tl.num_programs(0) * TILE):
        at = first + tl.arange(0, TILE)
        tl.store(target + at, value, at < size)


@triton.jit
def count_positive(pairs: tl.tensor) -> tl.tensor:
    """Per column, of whole numbers in fp32. A float addition clamps for free, at twice the rate of a comparison."""
    return tl.sum(tl.clamp(pairs, 0.0, 1.0), 0).to(tl.int32)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)


@triton.jit
def look_up(table: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Through shared memory, whatever the shapes. Places past the table's end give anything."""
    return tl.gather(table.ravel(), places.ravel() & table.numel - 1, 0).reshape(places.shape)


@triton.jit
def owners(items: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """The expert whose range holds each item; past the last range, the length of `ends`."""
    owner = tl.zeros_like(items)
    for digit in tl.static_range(log2(ends.shape[0]) - 1, -1, -1):
        owner += (look_up(ends, owner + (1 << digit) - 1) <= items).to(tl.int32) << digit
    return owner + (look_up(ends, owner) <= items).to(tl.int32)
