"""Prepared NVFP4. Its weights decode exactly, to 2^-7 of their values without the global scale."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.target_info import cuda_capability_geq

from ....weights import Weight
from ..intrinsics import MINUS_ZERO
from ..operands import Codec
from . import e2m1, e4m3, strips

BLOCKS, load_item, row_factor = "none", strips.load_item, strips.row_factor


def _programs(kind: str, most: int, converted: str) -> gl.constexpr:
    """From the two E4M3 scales in the low half of $2 to a pair of each, times the most that the dtype can hold.

    The first is for GPUs that have no instruction for E4M3.
    """
    rest = f""".reg .b32 most; .reg .b16 first, second; mov.b32 most, {most}; fma.rn.{kind} a, a, most, zero;
mov.b32 {{first, second}}, a; mov.b32 $0, {{first, first}}; mov.b32 $1, {{second, second}};"""
    shifted = ".reg .b32 a;" + e4m3.by_shifts(kind, "a", 0)
    return gl.constexpr(tuple(f"{{ {MINUS_ZERO} {widened} {rest} }}" for widened in (shifted, converted)))


_TO_FP16 = ".reg .b16 bytes; .reg .b32 a; cvt.u16.u32 bytes, $2; cvt.rn.f16x2.e4m3x2 a, bytes;"
_ON_TO_BF16 = """.reg .b16 g, h; .reg .f32 x, y;
mov.b32 {g, h}, a; cvt.f32.f16 x, g; cvt.f32.f16 y, h; cvt.rn.bf16x2.f32 a, y, x;"""
_FP16_SCALES = _programs("f16x2", 0x58005800, _TO_FP16)  # 2^7
_BF16_SCALES = _programs("bf16x2", 0x7B007B00, _TO_FP16 + _ON_TO_BF16)  # 2^119


def codec(weight: Weight, dtype: torch.dtype) -> Codec | None:
    return Codec(k_width=2, row_factors=True, gain=128.0, lines=4)


@gluon.jit
def decode(
    words: gl.tensor, scales: gl.tuple, INDEX: gl.constexpr, DTYPE: gl.constexpr, CODEC: gl.constexpr
) -> gl.tensor:
    PROGRAM: gl.constexpr = (_FP16_SCALES if DTYPE.is_fp16() else _BF16_SCALES)[cuda_capability_geq(8, 9)]
    lower, run = strips.places(words)
    both = gl.where(run == 0, scales[2 * INDEX], scales[2 * INDEX + 1]) >> 16 * lower
    first, second = gl.inline_asm_elementwise(PROGRAM, "=r,=r,r", [both], (gl.int32, gl.int32), True, 1)
    return e2m1.scaled(words, first, second, DTYPE)
