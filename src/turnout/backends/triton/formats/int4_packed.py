"""Prepared INT4."""

import triton
import triton.language as tl

from ....formats import int4_packed
from ....weights import Weight
from . import dense, four_bit, int4
from .matrix import Matrix, WeightLayout, in_order
from .strips import by_input, line_at, load_words, place_in_line

decline, numerics, tile_kind, input_order = four_bit.decline, dense.numerics, int4.tile_kind, in_order


def layout_of(weight: Weight) -> WeightLayout:
    """Steps of the least group, as wider ones spill."""
    groups, lines = int4_packed.groups_per_step(weight.parts), int4_packed.lines_per_step(weight.parts)
    return WeightLayout(1, 32, False, True, groups, lines)


@triton.jit
def accumulate(
    total: tl.tensor,
    tokens: tl.tensor,
    factor: tl.tensor | None,
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    least: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    zeros, scales = _load_groups(weight, expert, output, start // 32 + tl.arange(0, 1), inputs, LAYOUT)
    codes = by_input(_load_codes(weight, expert, output, start, inputs, TILE.block_k)) - zeros
    return int4.add_scaled_product(total, codes, scales, tokens, factor, TILE)


@triton.jit
def load(
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    least: tl.tensor | None,
    start: tl.tensor,
    inputs: tl.tensor,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    zeros, scales = _load_groups(weight, expert, output, start // 32 + tl.arange(0, WIDTH // 32), inputs, LAYOUT)
    codes = _load_codes(weight, expert, output, start, inputs, WIDTH)
    return by_input((codes - zeros[:, :, None, None]) * scales[:, :, None, None])


@triton.jit
def _load_codes(
    weight: Matrix, expert: tl.tensor, output: tl.tensor, start: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    words, value = load_words(weight, expert, output, start, inputs, WIDTH), tl.arange(0, 8)[None, None, None, :]
    return (words[:, :, :, None] >> value // 2 * 4 + value % 2 * 16 & 15).to(tl.float32)


@triton.jit
def _load_groups(
    weight: Matrix, expert: tl.tensor, output: tl.tensor, run: tl.tensor, inputs: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The zero points and the scales of some runs of 32 inputs, [rows, runs]."""
    first_line, group = run // 4 * LAYOUT.lines, run % 4 // (4 // LAYOUT.groups)
    place, present = place_in_line(weight, output), 32 * run[None, :] < inputs
    scales = tl.load(line_at(weight, expert, output, first_line + group) + place, present, 0.0).to(tl.float32)
    if LAYOUT.lines == LAYOUT.groups:
        zeros = tl.full(scales.shape, 8, tl.float32)
    else:
        at = (line_at(weight, expert, output, first_line + LAYOUT.groups) + place).to(tl.pointer_type(tl.int16))
        zeros = (tl.load(at, present, 0).to(tl.int32) >> 4 * group[None, :] & 15).to(tl.float32)
    return zeros, scales
