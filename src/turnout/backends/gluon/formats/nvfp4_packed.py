"""Prepared NVFP4. Its weights decode exactly, to 2^-7 of their values without the global scale."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....weights import Weight
from ..operands import Codec
from . import e2m1, strips

BLOCKS, load_item, row_factor = "none", strips.load_item, strips.row_factor

# From the two E4M3 scales in the low half of $2 to a pair of each, times the most that the dtype can hold.
_SCALES = """{{ .reg .b16 bytes, a, b; .reg .b32 both, most; .reg .f32 x, y;
cvt.u16.u32 bytes, $2; cvt.rn.f16x2.e4m3x2 both, bytes; {}
mov.b32 {{a, b}}, both; mov.b32 $0, {{a, a}}; mov.b32 $1, {{b, b}}; }}"""
_FP16_SCALES = gl.constexpr(_SCALES.format("mov.b32 most, 0x58005800; mul.f16x2 both, both, most;"))  # 2^7
_BF16_SCALES = gl.constexpr(
    _SCALES.format("""mov.b32 {a, b}, both; cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 both, y, x;
mov.b32 most, 0x7B007B00; mul.bf16x2 both, both, most;""")  # 2^119
)


def codec(weight: Weight, dtype: torch.dtype) -> Codec | None:
    return Codec(k_width=2, row_factors=True, gain=128.0, lines=4)


@gluon.jit
def decode(
    words: gl.tensor, scales: gl.tuple, INDEX: gl.constexpr, DTYPE: gl.constexpr, CODEC: gl.constexpr
) -> gl.tensor:
    PROGRAM: gl.constexpr = _FP16_SCALES if DTYPE.is_fp16() else _BF16_SCALES
    lower, run = strips.places(words)
    both = gl.where(run == 0, scales[2 * INDEX], scales[2 * INDEX + 1]) >> 16 * lower
    first, second = gl.inline_asm_elementwise(PROGRAM, "=r,=r,r", [both], (gl.int32, gl.int32), True, 1)
    return e2m1.scaled(words, first, second, DTYPE)
