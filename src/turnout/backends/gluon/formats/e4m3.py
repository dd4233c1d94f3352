"""PTX that takes E4M3 codes to 16-bit floats, exactly. Only SM89 and later have an instruction for it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.target_info import cuda_capability_geq


def by_shifts(kind: str, pair: str, half: int) -> str:
    """From a half of the word $2 to a pair.

    With its magnitude at the bottom of a wider exponent, a code reads as its value over 2^8 or 2^120. The NaN code does
    not, so it is compared with, which gives a NaN's bits or 0.
    """
    shift, gain = {"f16x2": (7, 0x5C005C00), "bf16x2": (4, 0x7B807B80)}[kind]
    magnitude = 0x007F007F << shift
    return f"""{{ .reg .b32 t, nan, k; prmt.b32 t, $2, 0, {(0x9180, 0xB3A2)[half]}; shl.b32 t, t, {shift};
and.b32 t, t, {magnitude | 0x80008000}; abs.f16x2 nan, t; mov.b32 k, {magnitude}; set.eq.u32.f16x2 nan, nan, k;
mov.b32 k, {gain}; fma.rn.{kind} {pair}, t, k, nan; }}"""


def _word_by_shifts(kind: str) -> gl.constexpr:
    return gl.constexpr(f"{{ .reg .b32 a; {by_shifts(kind, 'a', 0)} {by_shifts(kind, '$1', 1)} mov.b32 $0, a; }}")


_SHIFTED_TO_FP16, _SHIFTED_TO_BF16 = _word_by_shifts("f16x2"), _word_by_shifts("bf16x2")
_TO_FP16 = gl.constexpr("""{ .reg .b16 a, b;
mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }""")
# Every e4m3 value is a bf16 too, so truncating is exact. Triton's own conversion takes a slower unit.
_TO_BF16 = gl.constexpr("""{ .reg .b16 a, b, h0, h1, h2, h3; .reg .b32 p, q, f0, f1, f2, f3;
mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 p, a; cvt.rn.f16x2.e4m3x2 q, b; mov.b32 {h0, h1}, p; mov.b32 {h2, h3}, q;
cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; cvt.f32.f16 f2, h2; cvt.f32.f16 f3, h3;
prmt.b32 $0, f0, f1, 0x7632; prmt.b32 $1, f2, f3, 0x7632; }""")


@gluon.constexpr_function
def widen_word(dtype: gl.dtype) -> gl.constexpr:
    """From $2 to the pairs $0 and $1."""
    if cuda_capability_geq(8, 9):
        return _TO_FP16 if dtype.is_fp16() else _TO_BF16
    return _SHIFTED_TO_FP16 if dtype.is_fp16() else _SHIFTED_TO_BF16
