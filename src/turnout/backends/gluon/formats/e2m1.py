"""E2M1 codes, laid out as `formats.mxfp4_packed` says, to 16-bit floats."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..intrinsics import MINUS_ZERO
from .strips import as_values

# From a word of codes `w` to the pairs a, b, c and d, which in bf16 are the values times 2^-126.
SPREAD = """shl.b32 a, w, 6; and.b32 a, a, 0x81C081C0;
shl.b32 b, w, 2; and.b32 b, b, 0x81C081C0;
shf.r.wrap.b32 c, w, w, 4; and.b32 c, c, 0x81C081C0;
and.b32 d, w, 0x81808180; shr.u32 t, w, 8; lop3.b32 d, t, 0x00400040, d, 0xEA;"""


def _program(kind: str, move: str) -> gl.constexpr:
    """$4 is the word. Its first 16 inputs take the pair of scales $5, and the others $6."""
    scales = zip("abcd", "5566", strict=True)
    products = "".join(
        f"{move.format(pair)} fma.rn.{kind} ${i}, {pair}, ${scale}, zero;" for i, (pair, scale) in enumerate(scales)
    )
    return gl.constexpr(f"{{ .reg .b32 w, a, b, c, d, t; {MINUS_ZERO} mov.b32 w, $4; {SPREAD} {products} }}")


_TO_BF16 = _program("bf16x2", "")
# Times 9, a magnitude lies 3 bits higher too. There it reads in fp16 as the value times 2^-14.
_TO_FP16 = _program("f16x2", "mul.lo.u32 {0}, {0}, 9; and.b32 {0}, {0}, 0x8E008E00;")


@gluon.jit
def scaled(words: gl.tensor, first: gl.tensor, second: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    PROGRAM: gl.constexpr = _TO_FP16 if DTYPE.is_fp16() else _TO_BF16
    pairs = gl.inline_asm_elementwise(
        PROGRAM, "=r,=r,=r,=r,r,r,r", [words, first, second], (gl.int32, gl.int32, gl.int32, gl.int32), True, 1
    )
    return as_values(pairs, DTYPE)
