"""Packed MXFP4 weights. A word holds codes of one output, and a register of wgmma needs two neighbouring outputs.

So a thread takes one half of each of two words, and decodes them as one word. A warp takes a group of 32 inputs.
A *line* is the 128 bytes that hold two neighbouring rows of a granule, upper and lower.
"""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .....weights import Rows
from ...formats.e2m1 import SPREAD
from ...formats.strips import join_eight, strip_scales
from ...fragments import GRANULE, STRIP
from ...intrinsics import async_load
from ...operands import Codec
from ...tiled import Crowd
from ...tiled.records import Gemm
from ..pipeline.dequant_loop import BLOCK_K, DECODED, DEPTH, multiply_decoded
from ..pipeline.records import HALF_N, Ring, Tiling
from ..pipeline.ring import swizzled

BLOCK, multiply = None, multiply_decoded
_STRIPS, _LINES = gl.constexpr(BLOCK_K // STRIP), gl.constexpr(4 * HALF_N // GRANULE)  # in a half; in a strip of one
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


def _layout(registers: list[list[int]], lanes: list[list[int]], warps: list[list[int]], *shape: int) -> gl.constexpr:
    return gl.constexpr(gl.DistributedLinearLayout(registers, lanes, warps, [], list(shape)))


# [line, word], for codes and for scales; and a thread's place: [group and half of the word, line, lane of the format]
_CODES = _layout([[0, 1], [0, 2], [0, 16]], [[1, 0], [2, 0], [0, 0], [0, 4], [0, 8]], [[0, 0], [4, 0]], 8, 32)
_SCALES = _layout([[0, 1], [0, 2]], [[1, 0], [2, 0], [0, 0], [0, 0], [0, 0]], [[0, 0], [4, 0]], 8, 4)
_PLACES = _layout([], [[0, 1, 0], [0, 2, 0], [1, 0, 0], [0, 0, 1], [0, 0, 2]], [[2, 0, 0], [0, 4, 0]], 4, 8, 4)

# $8 and $9 are the words of two outputs, $10 and $11 their scales, and $12 their exponents. The rest pick bytes.
# Bit 3 of a half is the sign of a code of the other half. Only an exponent of 254 overflows when doubled, giving NaN.
_DECODE = gl.constexpr(f"""{{ .reg .b32 w, s, f, a, b, c, d, t;
prmt.b32 w, $8, $9, $13; prmt.b32 t, $8, $9, $14; lop3.b32 w, w, t, 0x00080008, 0xD8;
prmt.b32 s, $10, $11, $15; shl.b32 s, s, 7; and.b32 s, s, 0x7F807F80;
prmt.b32 f, $12, 0, $16; shl.b32 f, f, 7;
add.bf16x2 t, f, f; mov.b32 a, 0; fma.rn.bf16x2 f, t, a, f;
{SPREAD}
mul.bf16x2 a, a, s; mul.bf16x2 b, b, s; mul.bf16x2 c, c, s; mul.bf16x2 d, d, s;
mul.bf16x2 a, a, f; mul.bf16x2 b, b, f; mul.bf16x2 c, c, f; mul.bf16x2 d, d, f;
mov.b32 {{$0, $1}}, a; mov.b32 {{$2, $3}}, b; mov.b32 {{$4, $5}}, c; mov.b32 {{$6, $7}}, d; }}""")


def tiling(crowd: Crowd, gemms: tuple[Gemm, ...], codec: Codec) -> Tiling:
    return replace(DECODED, together=16)


def describe(rows: Rows, outputs: int, tiling: Tiling) -> TensorDescriptor:
    box, layout = [1, _STRIPS.value, _LINES.value, 32], gl.NVMMASharedLayout(128, 32, rank=4)
    return TensorDescriptor.from_tensor(rows.weight.data.view(*rows.weight.data.shape[:2], -1, 32), box, layout)


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(gl.int32, [2 * TILING.num_stages, _STRIPS * _LINES, 32], swizzled(gl.int32)),
        gl.allocate_shared_memory(gl.int32, [TILING.num_stages, 2 * _STRIPS * _LINES, 4], _PLAIN),
    )


@gluon.jit
def load_scales(
    target: gl.shared_memory_descriptor,
    gemm: Gemm,
    expert: gl.tensor,
    columns: gl.tuple,
    k: gl.tensor,
    CODEC: gl.constexpr,
) -> None:
    """Four words for each line: the scales of its two rows, then the exponents of the upper and of the lower ones."""
    COPY: gl.constexpr = gl.BlockedLayout([1, 1], [_LINES, 4], [1, 1], [1, 0])
    line = gl.arange(0, _LINES, gl.SliceLayout(1, COPY))[:, None]
    which = gl.arange(0, 4, gl.SliceLayout(0, COPY))[None, :]
    scale_words = gemm.outputs // GRANULE * 8
    for half in gl.static_range(2):
        first = columns[half] // GRANULE * 8 + 2 * line
        word = gl.where(which < 2, first + which, scale_words + which % 2 * 2 + line % 4 // 2)
        for strip in gl.static_range(_STRIPS):
            output = k * BLOCK_K + strip * STRIP
            source = strip_scales(gemm.low, expert, output).to(gl.pointer_type(gl.int32)) + word
            inside = (first < scale_words) & (output < gemm.inputs)
            async_load(target.slice((half * _STRIPS + strip) * _LINES, _LINES), source, inside)


@gluon.jit
def decode(ring: Ring, stage: gl.tensor, GROUP: gl.constexpr, PART: gl.constexpr) -> gl.tuple:
    both = gl.join(_decode_strip(ring, stage, GROUP, 2 * PART), _decode_strip(ring, stage, GROUP, 2 * PART + 1))
    return both.permute(0, 3, 1, 2).reshape(HALF_N // 2, DEPTH, 2).split()


@gluon.jit
def _decode_strip(ring: Ring, stage: gl.tensor, GROUP: gl.constexpr, PART: gl.constexpr) -> gl.tensor:
    """[64 inputs, 16 outputs, low or high]."""
    codes = ring.weights.index(2 * stage + GROUP).slice(PART * _LINES, _LINES).load(_CODES)
    words = ring.weight_scales.index(stage).slice((GROUP * _STRIPS + PART) * _LINES, _LINES).load(_SCALES)
    by_lower = codes.reshape(_LINES, 2, 4, 2, 2).permute(0, 2, 1, 4, 3).split()  # line, lane, row, group, lower
    scales, exponents = words.reshape(_LINES, 2, 2).permute(0, 2, 1).split()
    upper = _decode_rows(by_lower[0], scales, exponents.split()[0], 0)
    lower = _decode_rows(by_lower[1], scales, exponents.split()[1], 1)
    # group, half, granule, pair of rows, lane, row, register's low bit, register's high bit, lower
    values = gl.join(upper, lower).reshape(2, 2, 2, 4, 4, 2, 2, 2, 2)
    return values.permute(2, 0, 6, 4, 1, 8, 3, 5, 7).reshape(HALF_N // 2, STRIP, 2)


@gluon.jit
def _decode_rows(codes: gl.tensor, scales: gl.tensor, exponents: gl.tensor, LOWER: gl.constexpr) -> gl.tensor:
    role = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, _PLACES)))[:, None][:, :, None]
    line = _by_line(gl.arange(0, _LINES, gl.SliceLayout(0, gl.SliceLayout(2, _PLACES))))
    group, half = role // 2, role % 2
    of_first, of_second = codes.split()[0].split(), codes.split()[1].split()  # group
    words = [gl.where(group == 0, _by_lane(of_first[row]), _by_lane(of_second[row])) for row in (0, 1)]
    sources = words[0], words[1], _by_line(scales.split()[0]), _by_line(scales.split()[1]), _by_line(exponents)
    picks = 0x5410 + 0x2222 * half, 0x3276 - 0x2222 * half, 0x4400 + 0x1111 * (2 * LOWER + group)
    values = gl.inline_asm_elementwise(
        _DECODE,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r,r,r,r,r,r",
        sources + picks + (0x4140 + 0x0202 * (line % 2),),
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16),
        True,
        1,
    )
    return join_eight(values)


@gluon.jit
def _by_lane(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(0, _PLACES), assert_trivial=True)[None, :, :]


@gluon.jit
def _by_line(values: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, _PLACES))
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)[None, :][:, :, None]
