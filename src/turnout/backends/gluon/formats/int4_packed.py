"""Prepared INT4. Set in the mantissa of 128 in bf16, or of 1024 in fp16, a code reads as that plus itself."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats import int4_packed
from ....weights import Weight
from ..intrinsics import MINUS_ZERO
from ..operands import Codec
from . import strips

BLOCKS, load_item, row_factor = "any size", strips.load_item, strips.row_factor


def _program(first: str, each: str, base: int) -> gl.constexpr:
    """w is a word of codes, z a pair of the base plus the zero point, and s a pair of scales."""
    pairs = (f"shr.u32 t, w, {4 * i}; lop3.b32 t, t, 0x000F000F, {base}, 0xEA; {each.format(i)}" for i in range(4))
    operands = f".reg .b32 w, z, s, t; mov.b32 w, $4; mov.b32 z, $5; mov.b32 s, $6; {MINUS_ZERO}"
    return gl.constexpr(f"{{ {operands} {first} {' '.join(pairs)} }}")


_BF16_BASE, _FP16_BASE = gl.constexpr(0x43004300), gl.constexpr(0x64006400)
_TO_BF16 = _program(
    ".reg .b32 minus_one; mov.b32 minus_one, 0xBF80BF80;",
    "fma.rn.bf16x2 t, z, minus_one, t; fma.rn.bf16x2 ${}, t, s, zero;",
    _BF16_BASE.value,
)
_TO_FP16 = _program("", "sub.f16x2 t, t, z; mul.f16x2 ${}, t, s;", _FP16_BASE.value)
_BY_POWER_OF_TWO = _program(
    "neg.bf16x2 z, z; fma.rn.bf16x2 z, z, s, zero;", "fma.rn.bf16x2 ${}, t, s, z;", _BF16_BASE.value
)
_FP16_TO_BF16 = gl.constexpr(
    "{ .reg .b16 h; .reg .f32 f; cvt.u16.u32 h, $1; cvt.f32.f16 f, h; cvt.rn.bf16x2.f32 $0, f, f; }"
)
_BF16_TO_FP16 = gl.constexpr("{ .reg .b32 f; shl.b32 f, $1, 16; cvt.rn.f16x2.f32 $0, f, f; }")


def codec(weight: Weight, dtype: torch.dtype) -> Codec | None:
    """A wide group has few distinct weights, so the errors of rounding them to bf16 would not average out."""
    assert weight.scale is not None
    groups, in_bf16 = int4_packed.groups_per_step(weight.parts), dtype != torch.float16
    return Codec(
        k_width=2,
        row_factors=True,
        lines=int4_packed.lines_per_step(weight.parts),
        groups=groups,
        fp16_scales=weight.scale.dtype == torch.float16,
        split_scales=in_bf16 and groups == 1,
        rounds=in_bf16 and groups > 1,
    )


@gluon.jit
def decode(
    words: gl.tensor, scales: gl.tuple, INDEX: gl.constexpr, DTYPE: gl.constexpr, CODEC: gl.constexpr
) -> gl.tensor:
    GROUPS: gl.constexpr = CODEC.groups
    BASE: gl.constexpr = _FP16_BASE if DTYPE.is_fp16() else _BF16_BASE
    PROGRAM: gl.constexpr = _BY_POWER_OF_TWO if CODEC.split_scales else _TO_FP16 if DTYPE.is_fp16() else _TO_BF16
    lower, run = strips.places(words)
    line = gl.where(run == 0, scales[2 * INDEX * GROUPS // 4], scales[(2 * INDEX + 1) * GROUPS // 4])
    scale = strips.permute_bytes(line, 0x1010 + 0x2222 * lower)
    if CODEC.split_scales:
        if CODEC.fp16_scales:
            scale = strips.permute_bytes(strips.scale_bits(scale, CODEC), 0x3232)
        scale &= ~0x007F007F
    elif CODEC.fp16_scales != DTYPE.is_fp16():
        CONVERT: gl.constexpr = _FP16_TO_BF16 if CODEC.fp16_scales else _BF16_TO_FP16
        scale = gl.inline_asm_elementwise(CONVERT, "=r,r", [scale], gl.int32, True, 1)
    zero = 8 if CODEC.lines == GROUPS else scales[GROUPS] >> 16 * lower + 4 * ((2 * INDEX + run) * GROUPS // 4) & 15
    pairs = gl.inline_asm_elementwise(
        PROGRAM,
        "=r,=r,=r,=r,r,r,r",
        [words, zero * 0x10001 + BASE, scale],
        (gl.int32, gl.int32, gl.int32, gl.int32),
        True,
        1,
    )
    return strips.as_values(pairs, DTYPE)
