"""Activations to a narrow type, with a scale for each 128 values of a row or for the whole of it."""

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...formats.fp8_block import FP8
from .fp8 import as_bytes, widen_e4m3
from .launch import launch
from .padding import power_of_two
from .pdl import await_previous, chained, pass_on, release_next

BLOCK = 128
_BLOCKS_PER_PROGRAM = 16
_MOST_COLUMNS = 4096


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The scale that takes a block's largest magnitude to FP8's. Its reciprocal is finite, even for zeros."""
    return tl.maximum(largest, 1e-35) * (1 / 448)


@triton.jit
def scale_into(largest: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For fp16 a power of two, which adds no rounding, and which puts the largest value between 2^14 and 2^15."""
    if DTYPE.is_fp16():
        exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23 & 255, 15)
        scale = (exponent - 14 << 23).to(tl.float32, bitcast=True)
    else:
        scale = scale_for(largest)
    return scale


@triton.jit(do_not_specialize=["tokens"])
def quantize_blocks(
    x: tl.tensor,
    strides: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    HIDDEN: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
    BESIDE_SORT: tl.constexpr,
) -> None:
    PER_ROW: tl.constexpr = (HIDDEN + 127) // 128
    release_next(PDL)
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    token = (block // PER_ROW).to(tl.int64)[:, None]
    column = (block % PER_ROW * 128).to(tl.int64)[:, None] + tl.arange(0, 128)[None, :]
    inside = (token < tokens) & (column < HIDDEN)
    if not BESIDE_SORT:
        await_previous(PDL)

    values = tl.load(x + token * strides[0] + column * strides[1], inside, 0.0).to(tl.float32)
    scale = scale_for(tl.max(tl.abs(values), 1, keep_dims=True))
    tl.store(scales + block[:, None], scale, token < tokens)
    values *= 1.0 / scale
    for term in tl.static_range(TERMS):
        rounded = values.to(tl.float8e4nv)
        tl.store(codes + (token * TERMS + term) * HIDDEN + column, rounded, inside)
        values -= rounded.to(tl.float32)
    if BESIDE_SORT and tl.program_id(0) == tl.num_programs(0) - 1:
        await_previous(PDL)  # so that this kernel ends after the sort


def empty_rows(x: torch.Tensor, terms: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes [T, terms, H] and scales [T, ceil(H / 128)]. A second term holds what the first left, at the same scale."""
    tokens, hidden = x.shape
    codes = x.new_empty((tokens, terms, hidden), dtype=FP8)
    return codes, x.new_empty((tokens, -(-hidden // BLOCK)), dtype=torch.float32)


def quantize_into(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, gpu: Gpu | None, *, beside_sort: bool = False
) -> None:
    """To run beside the sort launched just before, the results must be older than it, or they may reuse its scratch."""
    tokens, terms, hidden = codes.shape
    pdl = chained(gpu)
    programs = -(-scales.numel() // _BLOCKS_PER_PROGRAM)
    constants = hidden, terms, _BLOCKS_PER_PROGRAM, pdl, beside_sort
    launch(quantize_blocks, programs, x, x.stride(), codes, scales, tokens, *constants, num_warps=4, launch_pdl=pdl)


def quantize_rows(x: torch.Tensor, terms: int, gpu: Gpu | None) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = empty_rows(x, terms)
    quantize_into(x, codes, scales, gpu)
    return codes, scales


@triton.jit(do_not_specialize=["scale_row_stride", "scale_block_stride", "end"])
def quantize_whole_rows(
    x: tl.tensor,
    strides: tl.tuple,
    x_scale: tl.tensor | None,
    scale_row_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    end: tl.tensor | None,
    codes: tl.tensor,
    factors: tl.tensor,
    size: tl.tensor,
    COLUMNS: tl.constexpr,
    ALTERNATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a row. One that is wider than COLUMNS is read twice."""
    pass_on(PDL)
    row = tl.program_id(0).to(tl.int64)
    if end is not None and row >= tl.load(end):
        return
    x += row * strides[0]
    if x_scale is not None:
        x_scale += row * scale_row_stride
    values = _load_run(x, strides[1], x_scale, scale_block_stride, 0, size, COLUMNS)
    largest = tl.abs(values)
    for start in range(COLUMNS, size, COLUMNS):
        largest = tl.maximum(
            largest, tl.abs(_load_run(x, strides[1], x_scale, scale_block_stride, start, size, COLUMNS))
        )
    scale = scale_into(tl.max(largest), codes.dtype.element_ty)
    tl.store(factors + row, scale)
    for start in range(0, size, COLUMNS):
        if start > 0:
            values = _load_run(x, strides[1], x_scale, scale_block_stride, start, size, COLUMNS)
        scaled, column = values * (1.0 / scale), start + tl.arange(0, COLUMNS)
        if ALTERNATE:
            scaled = scaled.reshape(COLUMNS // 16, 2, 8).permute(0, 2, 1).reshape(COLUMNS)
        tl.store(codes + row * size + column, scaled, column < size)


@triton.jit
def _load_run(
    x: tl.tensor,
    stride: tl.tensor,
    x_scale: tl.tensor | None,
    scale_stride: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    column = start + tl.arange(0, COLUMNS)
    values = tl.load(x + column.to(tl.int64) * stride, column < size, 0)
    if x_scale is not None:
        values = widen_e4m3(values) * tl.load(x_scale + (column // 128).to(tl.int64) * scale_stride, column < size, 0.0)
    return values.to(tl.float32)


def quantize_by_row(
    x: torch.Tensor,
    x_scale: torch.Tensor | None,
    dtype: torch.dtype,
    gpu: Gpu | None,
    end: torch.Tensor | None = None,
    *,
    in_order: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes in FP8 or fp16, and a factor for each row before `end`, whose width must be a multiple of 16.

    Unless `in_order`, the two halves of each 16 FP8 values alternate, as they do when prepared weights decode to FP8.
    """
    (rows, size), pdl = x.shape, chained(gpu)
    codes, factors = x.new_empty(x.shape, dtype=dtype), x.new_empty(rows, dtype=torch.float32)
    given = as_bytes(x), x.stride(), x_scale, *((0, 0) if x_scale is None else x_scale.stride()), end
    constants = min(power_of_two(size), _MOST_COLUMNS), dtype == FP8 and not in_order, pdl
    launch(quantize_whole_rows, rows, *given, codes, factors, size, *constants, num_warps=4, launch_pdl=pdl)
    return codes, factors
