"""MXFP4 as checkpoints store it."""

import torch
import triton
import triton.language as tl

from ....formats.fp8_block import FP8
from ....formats.mxfp4 import GROUP
from ....weights import Weight
from ... import Layer, Matmul, Numerics
from ...common.launch import launch
from ...common.numerics import outputs_dtype, weights_of, wide_dtype
from ..tiles import has_tcgen05
from . import four_bit, matrix
from .decode import decode_e2m1, e8m0_factors
from .matrix import Matrix, add_product, load_groups, load_rows

layout_of, decline = matrix.layout_of, four_bit.decline
_GROUPS_PER_PROGRAM = 64


def numerics(work: Layer | Matmul) -> Numerics:
    """Without tcgen05, SM120 included, Triton's `dot_scaled` would widen both of these operands to bf16."""
    if has_tcgen05(work.gpu) and work.precision == "fp8" and all(each.data.stride(2) == 1 for each in weights_of(work)):
        return Numerics(FP8, FP8, outputs_dtype(work, wide_dtype(work)), "row")
    return decoded_numerics(work)


def decoded_numerics(work: Layer | Matmul) -> Numerics:
    return Numerics(work.x.dtype, torch.bfloat16, outputs_dtype(work, wide_dtype(work)))


def tile_kind(weight: Weight, x: torch.dtype, scaled: bool, native_fp8: bool) -> str:
    if native_fp8:
        return "e2m1 by fp8"
    if x != torch.bfloat16:
        return "e2m1, converted x"
    return "e2m1" if weight.data.stride(2) == 1 else "input-major e2m1"


@triton.jit
def input_order(TILE: tl.constexpr) -> tl.tensor:
    """The order in which a step's inputs are summed.

    Four lanes share a row of a tensor-core operand, taking `TILE.run` inputs in turn. In this order each lane's
    turns add up to one whole group of 32: a single 16-byte load, with a single scale.
    """
    RUN: tl.constexpr = TILE.run
    place = tl.arange(0, TILE.block_k)
    turn, lane = place % 128 // (4 * RUN), place // RUN % 4
    order = place // 128 * 128 + lane * 32 + turn * RUN + place % RUN
    return tl.max_contiguous(tl.multiple_of(order, RUN), RUN)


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
    ROWS: tl.constexpr = output.shape[0]
    if tokens.dtype.is_fp8():
        codes = load_rows(weight, expert, output, start // 2, inputs // 32 * 16, TILE.block_k // 2)
        scales = _load_scales(weight, expert, output, start, inputs, TILE.block_k // 32).to(tl.uint8)
        # Tokens need scales too. Triton 3.6 fails if two products share theirs, so it must not see that they are equal.
        ones = tl.full([TILE.block_m, TILE.block_k // 32], 127 + (weight.first < 0), tl.uint8)
        total = tl.dot_scaled(codes, scales, "e2m1", tokens, ones, "e4m3", total)
    elif TILE.block_k < 128:
        codes = load_rows(weight, expert, output, start // 2, inputs // 32 * 16, TILE.block_k // 2)
        group = start // 32 + tl.arange(0, TILE.block_k // 32)
        scales = load_groups(
            weight.scale, weight.scale_strides, expert, weight.first + output, group, 32 * group < inputs
        )
        values = decode_e2m1(codes.reshape(ROWS, TILE.block_k // 32, 16), e8m0_factors(scales.to(tl.int32)[:, :, None]))
        total = add_product(total, values.reshape(ROWS, TILE.block_k), tokens, factor, TILE)
    else:
        values = _load_groups(weight, expert, output, start // 2, start, inputs, TILE.block_k)
        values = values.reshape(ROWS, TILE.block_k // 128, 4, 32 // TILE.run, TILE.run)
        total = add_product(total, values.permute(0, 1, 3, 2, 4).reshape(ROWS, TILE.block_k), tokens, factor, TILE)
    return total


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
    values = _load_groups(weight, expert, output, start // 128 * 64, start, inputs, WIDTH).reshape(
        output.shape[0], WIDTH
    )
    if LAYOUT.input_major:  # Triton would fold the last reshape into shared memory, and fail to compile
        values = tl.where((start + tl.arange(0, WIDTH) < inputs)[None, :], values, 0.0)
    return values


@triton.jit
def _load_groups(
    weight: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    first_byte: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    codes = load_rows(weight, expert, output, first_byte, inputs // 32 * 16, WIDTH // 2)
    scales = _load_scales(weight, expert, output, start, inputs, WIDTH // 32)
    return decode_e2m1(codes.reshape(output.shape[0], WIDTH // 32, 16), e8m0_factors(scales[:, :, None]))


@triton.jit
def _load_scales(
    weight: Matrix, expert: tl.tensor, output: tl.tensor, start: tl.tensor, inputs: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """Only loads of 4 bytes and up are made ahead of time, so each scale comes inside the aligned word that holds it.

    They are loaded for two rows at a time. If they came laid out as the codes are, Triton would decode in that layout
    and pass the result through shared memory. The compile tests watch for this.
    """
    ROWS: tl.constexpr = output.shape[0]
    rows = (weight.first + output).to(tl.int64).reshape(ROWS // 2, 1, 2)
    group = tl.arange(0, GROUPS)[None, :, None]
    strides = weight.scale_strides
    addresses = (weight.scale + expert * strides[0] + rows * strides[1] + group.to(tl.int64) * strides[2]).to(tl.int64)
    present = tl.broadcast_to(start + 32 * group < inputs, addresses.shape).ravel()
    along = tl.cast(start // 128, tl.int64) * strides[2]
    if weight.whole_words:
        words = tl.load(((addresses & -4).to(tl.pointer_type(tl.int32)) + along).ravel(), present, 0)
        scales = words.reshape(addresses.shape) >> (addresses & 3).to(tl.int32) * 8 & 255
    else:
        scales = tl.load((addresses.to(tl.pointer_type(tl.uint8)) + 4 * along).ravel(), present, 0)
        scales = scales.reshape(addresses.shape).to(tl.int32)
    return scales.permute(0, 2, 1).reshape(ROWS, GROUPS)


@triton.jit
def dequantize_groups(
    data: tl.tensor,
    strides: tl.tuple,
    scale: tl.tensor,
    scale_strides: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, group = place // groups, place % groups
    expert, output, inside = row // outputs, row % outputs, row < rows
    column = group * 16 + tl.arange(0, 16)[None, :]
    pairs = tl.load(data + expert * strides[0] + output * strides[1] + column * strides[2], inside, 0).to(tl.int32)
    at = expert * scale_strides[0] + output * scale_strides[1] + group * scale_strides[2]
    exponent = tl.load(scale + at, inside, 0).to(tl.int32)

    # At the top and bottom of fp32's exponent, a code reads as its value times 2^-126.
    codes = tl.interleave(pairs & 15, pairs >> 4)
    values = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    factor = tl.where(exponent == 255, 0x7FC00000, tl.maximum(exponent << 23, 1 << 22)).to(tl.float32, bitcast=True)
    tl.store(out + place * 32 + tl.arange(0, 32)[None, :], values * factor, inside)


def dequantize(weight: Weight, out: torch.Tensor) -> None:
    """Exact: subnormals and -0 are kept, overflow is infinite, and the scale 255 is NaN."""
    (experts, outputs, inputs), data, scale = weight.shape, weight.data, weight.scale
    assert scale is not None
    rows, groups = experts * outputs, inputs // GROUP
    arguments = data, data.stride(), scale, scale.stride(), out, rows, outputs, groups, _GROUPS_PER_PROGRAM
    launch(dequantize_groups, -(-rows * groups // _GROUPS_PER_PROGRAM), *arguments, num_warps=4)
