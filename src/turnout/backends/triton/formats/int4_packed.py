"""Prepared INT4."""

import triton
import triton.language as tl

from ....formats import int4_packed
from ....weights import Weight
from . import dense, four_bit
from .matrix import Matrix, WeightLayout, in_order
from .strips import by_input, line_at, load_words, place_in_line

decline, numerics = four_bit.decline, dense.numerics
tile_kind, input_order, accumulate = four_bit.tile_kind, in_order, None


def layout_of(weight: Weight) -> WeightLayout:
    return WeightLayout(
        0, 0, False, True, int4_packed.groups_per_step(weight.parts), int4_packed.lines_per_step(weight.parts)
    )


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
    run = start // 32 + tl.arange(0, WIDTH // 32)
    first_line, group = run // 4 * LAYOUT.lines, run % 4 // (4 // LAYOUT.groups)
    place, present = place_in_line(weight, output), 32 * run[None, :] < inputs
    words = load_words(weight, expert, output, start, inputs, WIDTH)
    value = tl.arange(0, 8)[None, None, None, :]
    codes = (words[:, :, :, None] >> value // 2 * 4 + value % 2 * 16 & 15).to(tl.float32)
    if LAYOUT.lines == LAYOUT.groups:
        codes -= 8
    else:
        at = (line_at(weight, expert, output, first_line + LAYOUT.groups) + place).to(tl.pointer_type(tl.int16))
        codes -= (tl.load(at, present, 0).to(tl.int32) >> 4 * group[None, :] & 15).to(tl.float32)[:, :, None, None]
    scales = tl.load(line_at(weight, expert, output, first_line + group) + place, present, 0.0)
    return by_input(codes * scales.to(tl.float32)[:, :, None, None])
