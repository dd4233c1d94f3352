"""Activations to FP8, with a scale for each 128 values of a row."""

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...formats.fp8_block import FP8
from .launch import launch
from .pdl import await_previous, chained, release_next

BLOCK = 128
_BLOCKS_PER_PROGRAM = 16


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The scale that takes a block's largest magnitude to FP8's. Its reciprocal is finite, even for zeros."""
    return tl.maximum(largest, 1e-35) * (1 / 448)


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
