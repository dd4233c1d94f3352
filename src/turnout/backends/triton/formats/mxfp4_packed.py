"""Prepared MXFP4."""

import torch
import triton
import triton.language as tl

from ....formats.mxfp4_packed import BIT_PLACES, FOLDED
from ....formats.strips import STRIP, is_deinterleaved
from ....weights import Weight
from ...common.launch import launch
from . import four_bit, matrix, mxfp4
from .decode import decode_packed_e2m1, e8m0_factors
from .matrix import Matrix, in_order
from .strips import by_input, line_at, load_words, place_in_line

layout_of, decline, numerics = matrix.layout_of, four_bit.decline, mxfp4.decoded_numerics
input_order, accumulate = in_order, None
_FOLDED = tl.constexpr(FOLDED)
# For each bit of a code, five bits for its place in each of a word's eight slots.
_SLOTS = [half for register in BIT_PLACES for half in register]
_PLACES = tl.constexpr(tuple(sum(places[bit] << 5 * i for i, places in enumerate(_SLOTS)) for bit in range(4)))


def tile_kind(weight: Weight, x: torch.dtype, scaled: bool, native_fp8: bool) -> str:
    """The tile of 64 tokens spills where x is converted, and Triton 3.6 fails to compile it for SM100."""
    return "narrow 4-bit"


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
    at = line_at(weight, expert, output, run // 2) + 2 * place_in_line(weight, output) + run[None, :] % 2
    folded = tl.load(at, 32 * run[None, :] < inputs, _FOLDED).to(tl.int32)
    last = line_at(weight, expert, output, inputs // 64 + tl.arange(0, 1))
    exponent = tl.load(last + (weight.first + output)[:, None] % 16).to(tl.int32)
    factors = e8m0_factors(folded - _FOLDED + exponent & 255)[:, :, None]
    return by_input(decode_packed_e2m1(load_words(weight, expert, output, start, inputs, WIDTH), factors))


@triton.jit
def quantize_strips(
    values: tl.tensor,
    strides: tl.tuple,
    data: tl.tensor,
    data_strides: tl.tuple,
    scale: tl.tensor,
    scale_strides: tl.tuple,
    strips: tl.tensor,
    inputs: tl.tensor,
    DEINTERLEAVED: tl.constexpr,
) -> None:
    """A program takes a strip, and reads it twice: a row's scales are stored relative to its largest."""
    expert, strip = (tl.program_id(0) // strips).to(tl.int64), (tl.program_id(0) % strips).to(tl.int64)
    row = tl.arange(0, 16)
    source = 16 * strip + row
    if DEINTERLEAVED:
        source = source % (8 * strips) * 2 + source // (8 * strips)
    values += expert * strides[0] + source[:, None, None] * strides[1]
    data += expert * data_strides[0] + strip * data_strides[1]
    scale += expert * scale_strides[0] + strip * scale_strides[1]

    largest = tl.full([16, 2], 2, tl.int32)
    for granule in range(inputs // 64):
        largest = tl.maximum(largest, _round_granule(values, strides[2], granule)[1])
    exponent = tl.max(largest, 1) - 1
    tl.store(scale + inputs // 64 * 32 + row, exponent)

    pair = (row % 8 * 2 + row // 8)[:, None] * 2 + tl.arange(0, 2)[None, :]  # of a row and a run, among the 32
    slot = (tl.arange(0, 32) // 8 * 2 + tl.arange(0, 32) % 2).to(tl.int64)[None, None, :]  # the register, and its half
    for granule in range(inputs // 64):
        codes, scales = _round_granule(values, strides[2], granule)
        tl.store(scale + granule * 32 + pair, scales - exponent[:, None] + _FOLDED)
        bits = tl.zeros_like(codes)
        for bit in tl.static_range(4):
            bits |= (codes >> bit & 1) << (tl.full([], _PLACES[bit], tl.int64) >> 5 * slot & 31).to(tl.int32)
        words = tl.sum(tl.sum(bits.reshape(16, 2, 4, 4, 2), 4), 2)
        at = (pair // 4 * 16 + pair % 4)[:, :, None] + 4 * tl.arange(0, 4)[None, None, :]
        tl.store(data + granule * 128 + at, words)


@triton.jit
def _round_granule(rows: tl.tensor, stride: tl.tensor, granule: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes [16, 2, 32] and scales [16, 2] that `formats.mxfp4.encode` gives."""
    column = 64 * granule + 32 * tl.arange(0, 2)[None, :, None] + tl.arange(0, 32)[None, None, :]
    groups = tl.load(rows + column.to(tl.int64) * stride).to(tl.float32)
    largest = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2)
    scales = tl.maximum((largest + 0x3FFFFF >> 23) - 2, 0)  # the largest code, 6, is 1.5 x 2^2
    scales = tl.where((largest == 0) | (largest >= 0x7F800000), 124 + (largest == 0x7F800000).to(tl.int32), scales)
    groups *= (254 - scales << 23).to(tl.float32, bitcast=True)[:, :, None]
    size = tl.abs(groups)
    codes = (groups.to(tl.int32, bitcast=True) >> 28 & 8) + (size > 0.25) + (size >= 0.75) + (size > 1.25)
    codes = codes + (size >= 1.75) + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    return codes, tl.where(largest >= 0x7F800000, 255, scales)


def quantize_into(weight: Weight, values: torch.Tensor) -> None:
    (experts, outputs, inputs), scale = weight.shape, weight.scale
    assert scale is not None
    deinterleaved = is_deinterleaved(weight.data)
    data = weight.data.view(experts, outputs // STRIP, -1)
    tensors = values, values.stride(), data, data.stride(), scale, scale.stride()
    launch(quantize_strips, experts * data.shape[1], *tensors, data.shape[1], inputs, deinterleaved, num_warps=2)
