"""Packed MXFP4 words to bf16, in registers. The bit layout is that of formats/mxfp4/mxfp4_packed.py."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats import strips
from ..operands import Matrix

STRIP, GRANULE = gl.constexpr(strips.STRIP), gl.constexpr(strips.GRANULE)

# From a word of codes `w` and a pair of scales `s` to the pairs of values a, b, c and d.
SPREAD = """shl.b32 a, w, 6; and.b32 a, a, 0x81C081C0;
shl.b32 b, w, 2; and.b32 b, b, 0x81C081C0;
shf.r.wrap.b32 c, w, w, 4; and.b32 c, c, 0x81C081C0;
and.b32 d, w, 0x81808180; shr.u32 t, w, 8; lop3.b32 d, t, 0x00400040, d, 0xEA;
mul.bf16x2 a, a, s; mul.bf16x2 b, b, s; mul.bf16x2 c, c, s; mul.bf16x2 d, d, s;"""

# $8 is a word of codes, $9 a word of scale bytes, and $10 picks one of those into both halves of a register.
_DECODE = gl.constexpr(f"""{{ .reg .b32 w, s, a, b, c, d, t;
mov.b32 w, $8; prmt.b32 s, $9, 0, $10; shl.b32 s, s, 7;
{SPREAD}
mov.b32 {{$0, $1}}, a; mov.b32 {{$2, $3}}, b; mov.b32 {{$4, $5}}, c; mov.b32 {{$6, $7}}, d; }}""")


@gluon.jit
def decode(words: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Granules [N, 8 rows, 16 words] and their scale words [N, 8, 1] to values [N, 16, 64], in mma's order for A."""
    N: gl.constexpr = words.shape[0]
    word = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, words.type.layout)))[None, :][:, None, :]
    v = gl.inline_asm_elementwise(
        _DECODE,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r",
        [words, scales, 0x4040 + 0x0101 * (word % 4)],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16),
        True,
        1,
    )
    # granule, row, lane, lower rows, group, half of the register, register's low bit, register's high bit
    return join_eight(v).reshape(N, 8, 4, 2, 2, 2, 2, 2).permute(0, 3, 1, 4, 7, 6, 2, 5).reshape(N, 16, 64)


@gluon.jit
def join_eight(v: gl.tuple) -> gl.tensor:
    """On three new axes: the bits of the index, from the lowest."""
    return gl.join(gl.join(gl.join(v[0], v[1]), gl.join(v[2], v[3])), gl.join(gl.join(v[4], v[5]), gl.join(v[6], v[7])))


@gluon.jit
def strip_scales(matrix: Matrix, expert: gl.tensor, output: gl.tensor) -> gl.tensor:
    """Where the scales of the strip that holds an output start."""
    strip = (matrix.first + output) // STRIP
    return matrix.scale + expert.to(gl.int64) * matrix.scale_expert_stride + strip * matrix.scale_row_stride


@gluon.jit
def excess_at(matrix: Matrix, expert: gl.tensor, output: gl.tensor, inputs: gl.tensor) -> gl.tensor:
    """Where the exponent lies that was taken out of an output's scales."""
    return strip_scales(matrix, expert, output) + (inputs // GRANULE * 32 + output % STRIP)


@gluon.jit
def factor_of(excess: gl.tensor) -> gl.tensor:
    return gl.where(excess == 254, 0x7FFFFFFF, excess.to(gl.int32) << 23).to(gl.float32, bitcast=True)
