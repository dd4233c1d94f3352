"""Prepared MXFP4."""

import triton
import triton.language as tl

from ....formats.mxfp4_packed import FOLDED
from . import four_bit, matrix, mxfp4
from .decode import decode_packed_e2m1, e8m0_factors
from .matrix import Matrix, in_order
from .strips import by_input, line_at, load_words, place_in_line

storage_of, decline, numerics = matrix.storage_of, four_bit.decline, mxfp4.numerics
tile_kind, input_order, accumulate = four_bit.tile_kind, in_order, None
_FOLDED = tl.constexpr(FOLDED)


@triton.jit
def load(
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    least: tl.tensor | None,
    start: tl.tensor,
    inputs: tl.tensor,
    STORAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    run = start // 32 + tl.arange(0, WIDTH // 32)
    at = line_at(weight, expert, output, run // 2) + 2 * place_in_line(weight, output) + run[None, :] % 2
    folded = tl.load(at, 32 * run[None, :] < inputs, _FOLDED).to(tl.int32)
    last = line_at(weight, expert, output, inputs // 64 + tl.arange(0, 1))
    exponent = tl.load(last + (weight.first + output)[:, None] % 16).to(tl.int32)
    factors = e8m0_factors(folded - _FOLDED + exponent & 255)[:, :, None]
    return by_input(decode_packed_e2m1(load_words(weight, expert, output, start, inputs, WIDTH), factors))
