"""Reads prepared weights, whose layout `formats.strips` describes, a word at a time."""

import triton
import triton.language as tl

from .matrix import Matrix


@triton.jit
def load_words(
    weight: Matrix, expert: tl.tensor, output: tl.tensor, start: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """[rows, runs of 32 inputs, 4 lanes]."""
    row, run = (weight.first + output)[:, None, None], (start // 32 + tl.arange(0, WIDTH // 32))[None, :, None]
    strip = weight.data + expert * weight.strides[0] + (row // 16).to(tl.int64) * weight.strides[1]
    word = run // 2 * 128 + row % 8 * 16 + tl.arange(0, 4)[None, None, :] * 4 + row % 16 // 8 * 2 + run % 2
    return tl.load(strip + word, 32 * run < inputs, 0)


@triton.jit
def line_at(weight: Matrix, expert: tl.tensor, output: tl.tensor, line: tl.tensor) -> tl.tensor:
    """[rows, lines]: the start of those lines of each output's strip."""
    strides, strip = weight.scale_strides, ((weight.first + output) // 16)[:, None]
    return weight.scale + expert * strides[0] + (strip * strides[1] + line[None, :] * strides[2])


@triton.jit
def place_in_line(weight: Matrix, output: tl.tensor) -> tl.tensor:
    """[rows, 1]: which two bytes of a line are each output's."""
    row = (weight.first + output)[:, None]
    return row % 8 * 2 + row % 16 // 8


@triton.jit
def by_input(values: tl.tensor) -> tl.tensor:
    """From what each word decodes to, [rows, runs, lanes, 8 values], to [rows, inputs]."""
    ROWS: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1]
    return values.reshape(ROWS, RUNS, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, 32 * RUNS)
