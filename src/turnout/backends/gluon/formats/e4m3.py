"""PTX that takes E4M3 codes to 16-bit floats, exactly. Only SM89 and later have an instruction for it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.target_info import cuda_capability_geq

from ..intrinsics import MINUS_ZERO

# With its magnitude at the bottom of a wider exponent, a code reads as its value over a gain. The NaN code then reads
# as 480. Times a probe it alone overflows, and infinity times 0 is the NaN that is due.
_SHIFT_GAIN_PROBE = {"f16x2": (7, 0x5C00, 0x5860), "bf16x2": (4, 0x7B80, 0x7B0C)}  # 2^8 or 2^120; 140 / 256 of that


def by_shifts(kind: str) -> str:
    """Declares and fills the pairs a and b from the word $2, with no NaN yet."""
    shift, gain, probe = _SHIFT_GAIN_PROBE[kind]
    mask = (0x8000 | 0x7F << shift) * 0x10001
    pairs = (
        f"prmt.b32 {pair}, $2, 0, {bytes_and_signs}; shl.b32 {pair}, {pair}, {shift}; and.b32 {pair}, {pair}, {mask};"
        f"fma.rn.{kind} {pair}, {pair}, gain, zero;"
        for pair, bytes_and_signs in (("a", 0x9180), ("b", 0xB3A2))
    )
    constants = f"mov.b32 gain, {gain * 0x10001}; mov.b32 probe, {probe * 0x10001};"
    return f".reg .b32 a, b, p, q, gain, probe; {constants} {' '.join(pairs)}"


def nan_into_a(kind: str, suspect: str) -> str:
    return f"fma.rn.{kind} p, {suspect}, probe, zero; fma.rn.{kind} a, p, zero, a;"


def _word_by_shifts(kind: str) -> gl.constexpr:
    larger = f"abs.{kind} p, a; abs.{kind} q, b; max.{kind} p, p, q;"
    steps = MINUS_ZERO, by_shifts(kind), larger, nan_into_a(kind, "p"), "mov.b32 $0, a; mov.b32 $1, b;"
    return gl.constexpr(f"{{ {' '.join(steps)} }}")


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
    """From $2 to the pairs $0 and $1. A NaN of the second may show in the first instead, which a sum cannot tell."""
    if cuda_capability_geq(8, 9):
        return _TO_FP16 if dtype.is_fp16() else _TO_BF16
    return _SHIFTED_TO_FP16 if dtype.is_fp16() else _SHIFTED_TO_BF16
