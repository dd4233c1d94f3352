"""Prepared NVFP4."""

import triton
import triton.language as tl

from ...common.fp8 import widen_e4m3
from . import dense, four_bit, nvfp4
from .decode import decode_packed_e2m1
from .matrix import Matrix, in_order
from .strips import by_input, line_at, load_words, place_in_line

layout_of, decline, numerics = nvfp4.layout_of, four_bit.decline, dense.numerics
tile_kind, input_order, accumulate = four_bit.tile_kind, in_order, None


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
    ROWS: tl.constexpr = output.shape[0]
    group = start // 16 + tl.arange(0, WIDTH // 16)
    at = line_at(weight, expert, output, group // 2) + 2 * place_in_line(weight, output) + group[None, :] % 2
    scales = widen_e4m3(tl.load(at, 16 * group[None, :] < inputs, 0))
    words = load_words(weight, expert, output, start, inputs, WIDTH)
    codes = by_input(decode_packed_e2m1(words, tl.full(words.shape, 0x3F803F80, tl.int32))).to(tl.float32)
    return (codes.reshape(ROWS, WIDTH // 16, 16) * scales[:, :, None]).reshape(ROWS, WIDTH)
