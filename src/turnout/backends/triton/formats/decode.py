"""FP8 and FP4 codes to 16-bit floats, exactly, on a GPU that has no conversion for either.

A code's sign and magnitude bits, moved to the top and to the bottom of a wider float's exponent, read as its value
times a power of two, subnormal codes included. One multiplication undoes that. All work is on pairs of 16 bits.
Products are an `fma` with -0, because Ampere has no `mul.bf16x2`.
"""

import triton
import triton.language as tl


def _fp8_program(kind: str, shift: int, rebias: int, probe: int) -> tl.constexpr:
    """The NaN code reads as 480. Times `probe` it alone overflows, and infinity times 0 is the NaN that is due."""
    pairs = (
        f"""
        prmt.b32 high, $2, 0, {selector};
        shr.u32 low, high, {shift};
        and.b32 low, low, {0x7F007F00 >> shift};
        lop3.b32 low, high, 0x80008000, low, 0xEA;
        fma.rn.{kind} low, low, rebias, minus_zero;
        fma.rn.{kind} high, low, probe, minus_zero;
        fma.rn.{kind} ${pair}, high, zero, low;"""
        for pair, selector in enumerate(("0x1404", "0x3424"))
    )
    return tl.constexpr(f"""{{
        .reg .b32 high, low, rebias, probe, zero, minus_zero;
        mov.b32 rebias, {rebias * 0x10001};
        mov.b32 probe, {probe * 0x10001};
        mov.b32 zero, 0;
        mov.b32 minus_zero, 0x80008000;{"".join(pairs)}
    }}""")


def _fp4_program() -> tl.constexpr:
    """A byte's nibbles go to the two halves of a word. Times 0x1040, each lies at bits 6-9 and again at 12-15."""
    pairs = (
        f"""
        prmt.b32 pair, even, odd, 0x8{4 + byte}8{byte};
        mul.lo.u32 pair, pair, 0x1040;
        and.b32 pair, pair, 0x81C081C0;
        fma.rn.bf16x2 pair, pair, rebias, minus_zero;
        fma.rn.bf16x2 done{byte}, pair, ${5 + byte}, minus_zero;"""  # selector 8 spreads the top bit of `even`: a zero
        for byte in range(4)
    )
    return tl.constexpr(f"""{{
        .reg .b32 even, odd, pair, rebias, minus_zero;
        mov.b32 rebias, 0x7E807E80;
        mov.b32 minus_zero, 0x80008000;
        and.b32 even, $4, 0x0F0F0F0F;
        shr.u32 odd, $4, 4;
        and.b32 odd, odd, 0x0F0F0F0F;{"".join(pairs).replace("done", "$")}
    }}""")


_FP8_TO_FP16 = _fp8_program("f16x2", shift=1, rebias=0x5C00, probe=0x5860)  # 2^8; 140
_FP8_TO_BF16 = _fp8_program("bf16x2", shift=4, rebias=0x7B80, probe=0x7B0C)  # 2^120; 140 x 2^112
_FP4_TO_BF16 = _fp4_program()
_RESCALE_FP4 = tl.constexpr("""{
    .reg .b32 pair, rebias, minus_zero;
    mov.b32 rebias, 0x7E807E80;
    mov.b32 minus_zero, 0x80008000;
    fma.rn.bf16x2 pair, $1, rebias, minus_zero;
    fma.rn.bf16x2 $0, pair, $2, minus_zero;
}""")


@triton.jit
def decode_fp8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """From E4M3 codes held as uint8."""
    if DTYPE.is_bf16():
        values = tl.inline_asm_elementwise(_FP8_TO_BF16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    else:
        values = tl.inline_asm_elementwise(_FP8_TO_FP16, "=r,=r,r", [codes], tl.float16, True, 4).to(DTYPE)
    return values


@triton.jit
def decode_e2m1(codes: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """The two bf16 values of each byte, on a new last axis. `factors` are pairs of equal bf16, and are broadcast."""
    pairs = tl.inline_asm_elementwise(_FP4_TO_BF16, "=r,=r,=r,=r,r,r,r,r,r", [codes, factors], tl.int32, True, 4)
    return _unpair(pairs)


@triton.jit
def decode_packed_e2m1(words: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """The values of each word of a strip, on three new axes: its register in two bits, and the half."""
    even = tl.join(words << 6, words >> 4 & 0x0FFFFFFF | words << 28)
    odd = tl.join(words << 2, words & ~0x00400040 | words >> 8 & 0x00400040)
    pairs, factors = tl.join(even, odd) & (0x81C081C0 - 2**32), factors.expand_dims(-1).expand_dims(-1)
    return _unpair(tl.inline_asm_elementwise(_RESCALE_FP4, "=r,r,r", [pairs, factors], tl.int32, True, 1))


@triton.jit
def e8m0_factors(scales: tl.tensor) -> tl.tensor:
    """From bytes held as int32."""
    factors = tl.maximum(scales * 0x00800080, 0x00400040)  # 2^-127 is subnormal
    return tl.where(scales == 255, 0x7FC07FC0, factors)


@triton.jit
def _unpair(pairs: tl.tensor) -> tl.tensor:
    even, odd = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.bfloat16, tl.bfloat16), True, 1
    )
    return tl.join(even, odd)
