"""Prepared MXFP4. A row's largest scale is stored as 254, so its weights fit fp16 and FP8 too."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....formats.fp8_block import FP8
from ....weights import Weight
from ..fragments import GRANULE, STRIP
from ..operands import Codec, FlatMatrix
from . import e2m1, strips

BLOCKS, load_item = "none", strips.load_item

_FP16_SCALES = gl.constexpr("{ .reg .b32 s; max.u32 s, $1, $2; sub.u32 s, s, $2; shl.b32 $0, s, 10; }")
# $2 is a word of codes. Its scale $3 gives a table of the eight magnitudes, up to 384, which `prmt` looks them up in.
# A scale more than 2^11 below its row's largest would leave FP8's normal numbers, and is raised to that.
_LOW, _HIGH = (0x0C080000 - 242 * 0x08080800) % 2**32, (0x1C181410 - 242 * 0x08080808) % 2**32
_TO_FP8 = gl.constexpr(f"""{{ .reg .b32 e, low, high, t, u, picks, signs, found, first;
max.u32 e, $3, 243; mad.lo.u32 low, e, 0x08080800, {_LOW}; mad.lo.u32 high, e, 0x08080808, {_HIGH};
shr.u32 t, $2, 2; shl.b32 u, $2, 6; lop3.b32 u, t, u, 0x60006000, 0xD8;
prmt.b32 picks, $2, u, 0x7520; and.b32 picks, picks, 0x77777777;
prmt.b32 found, low, high, picks; shl.b32 u, $2, 2; lop3.b32 signs, t, u, 0xFF00FF00, 0xD8;
lop3.b32 first, signs, 0x80808080, found, 0xEA;
shr.u32 picks, picks, 16; prmt.b32 found, low, high, picks; shl.b32 u, $2, 4; prmt.b32 signs, $2, u, 0x3416;
lop3.b32 $1, signs, 0x80808080, found, 0xEA; mov.b32 $0, first; }}""")


def codec(weight: Weight, dtype: torch.dtype) -> Codec | None:
    return Codec(k_width=2, bf16_intermediate=True, row_factors=True, gain=1 / 32 if dtype == FP8 else 1.0, lines=2)


@gluon.jit
def decode(
    words: gl.tensor, scales: gl.tuple, INDEX: gl.constexpr, DTYPE: gl.constexpr, CODEC: gl.constexpr
) -> gl.tensor:
    lower, run = strips.places(words)
    if DTYPE.is_fp8():
        values = _to_fp8(words, strips.permute_bytes(scales[INDEX], 0x4440 + 2 * lower + run))
    else:
        pair = strips.permute_bytes(scales[INDEX], 0x4040 + 0x0101 * (2 * lower + run))
        if DTYPE.is_fp16():  # a scale more than 2^29 below its row's largest becomes 0
            pair = gl.inline_asm_elementwise(_FP16_SCALES, "=r,r,r", [pair, 0x00E000E0], gl.int32, True, 1)
        else:
            pair <<= 7
        values = e2m1.scaled(words, pair, pair, DTYPE)
    return values


@gluon.jit
def _to_fp8(words: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Within each 16 inputs, the two halves alternate."""
    N: gl.constexpr = words.shape[0]
    first, second = gl.inline_asm_elementwise(_TO_FP8, "=r,=r,r,r", [words, scale], (gl.int32, gl.int32), True, 1)
    registers = gl.join(first, second)
    twice = gl.join(registers, registers)
    codes = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [gl.join(twice, twice)], gl.float8e4nv, True, 4)
    # granule, row, lane, lower rows, run, register, byte
    return codes.reshape(N, 8, 4, 2, 2, 2, 4).permute(0, 3, 1, 4, 5, 2, 6).reshape(N, 16, 64)


@gluon.jit
def row_factor(
    matrix: FlatMatrix, expert: gl.tensor, output: gl.tensor, inputs: gl.tensor, CODEC: gl.constexpr
) -> gl.tensor:
    return gl.load(strips.strip_scales(matrix, expert, output) + (inputs // GRANULE * 32 + output % STRIP))
