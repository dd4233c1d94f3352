"""What the formats that are packed in strips share. `formats.strips` has the layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..fragments import STRIP, along, load_granules, per_item, words_layout
from ..operands import FlatMatrix

_HALVES = gl.constexpr("mov.b32 {$0, $1}, $8; mov.b32 {$2, $3}, $9; mov.b32 {$4, $5}, $10; mov.b32 {$6, $7}, $11;")


@gluon.jit
def strip_scales(matrix: FlatMatrix, expert: gl.tensor, output: gl.tensor) -> gl.tensor:
    """Where the scales of the strip that holds an output start."""
    strip = (matrix.first + output) // STRIP
    return matrix.scale + expert.to(gl.int64) * matrix.scale_expert_stride + strip * matrix.scale_row_stride


@gluon.jit
def load_item(
    matrix: FlatMatrix,
    expert: gl.tensor,
    output: gl.tensor,
    block: gl.tensor,
    live: gl.tensor,
    INPUTS: gl.constexpr,
    CODEC: gl.constexpr,
) -> gl.tuple:
    """Every format has whole lines in memory for a last granule that is missing, and no infinite scale in them."""
    WORDS: gl.constexpr = words_layout(gl.num_warps())
    within = (matrix.first + output) // STRIP * matrix.row_stride
    words = per_item(matrix.data + expert.to(gl.int64) * matrix.expert_stride + within, WORDS)
    words += along(8, 1, WORDS) * 16 + along(16, 2, WORDS)
    lines = per_item(strip_scales(matrix, expert, output).to(gl.pointer_type(gl.int32)), WORDS) + along(8, 1, WORDS)
    step, scales = per_item(block, WORDS), ()  # it comes last in each address, so that a loop works the rest out once
    for line in gl.static_range(gl.constexpr(CODEC.lines)):
        scales += (gl.load(lines + step * (8 * CODEC.lines) + 8 * line, per_item(live, WORDS), 0),)
    return load_granules(words + step * 256, 128, block, live, INPUTS, CODEC) + scales


@gluon.jit
def row_factor(
    matrix: FlatMatrix, expert: gl.tensor, output: gl.tensor, inputs: gl.tensor, CODEC: gl.constexpr
) -> gl.tensor:
    at = (matrix.first + output) * matrix.global_row_stride
    return gl.load(matrix.global_scale + expert.to(gl.int64) * matrix.global_expert_stride + at)


@gluon.jit
def places(words: gl.tensor) -> gl.tuple:
    """For granules [N, 8 rows, 16 words]: whether a word is of the lower rows, and which run of 32 inputs it holds.

    Each is the same in a register of every lane, so what follows from them is worked out by the compiler.
    """
    word = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, words.type.layout)))[None, :][:, None, :]
    return word // 2 % 2, word % 2


@gluon.jit
def scale_bits(words: gl.tensor, CODEC: gl.constexpr) -> gl.tensor:
    """The 16-bit scale in each word's low half, as the bits of an fp32."""
    if CODEC.fp16_scales:
        bits = words.to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32).to(gl.int32, bitcast=True)
    else:
        bits = words << 16
    return bits


@gluon.jit
def mantissas(line: gl.tensor, CODEC: gl.constexpr) -> gl.tensor:
    """From lines [N, 8, 1] to each row's scale over its power of two, [N, 16]."""
    bits = scale_bits(gl.join(line, line >> 16).permute(0, 3, 1, 2).reshape(line.shape[0], STRIP), CODEC)
    return (bits & 0x007FFFFF | 0x3F800000).to(gl.float32, bitcast=True)


@gluon.jit
def permute_bytes(words: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """A selector's 4 picks a zero."""
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", [words, selector], gl.int32, True, 1)


@gluon.jit
def as_values(registers: gl.tuple, DTYPE: gl.constexpr) -> gl.tensor:
    """From each word's four pairs to values [N, 16, 64], in mma's order for A."""
    N: gl.constexpr = registers[0].shape[0]
    values = gl.inline_asm_elementwise(
        _HALVES,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r",
        registers,
        (gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16, gl.int16),
        True,
        1,
    )
    # granule, row, lane, lower rows, run, half of the register, register's low bit, register's high bit
    return (
        join_eight(values)
        .to(DTYPE, bitcast=True)
        .reshape(N, 8, 4, 2, 2, 2, 2, 2)
        .permute(0, 3, 1, 4, 7, 6, 2, 5)
        .reshape(N, 16, 64)
    )


@gluon.jit
def join_eight(v: gl.tuple) -> gl.tensor:
    """On three new axes: the bits of the index, from the lowest."""
    return gl.join(gl.join(gl.join(v[0], v[1]), gl.join(v[2], v[3])), gl.join(gl.join(v[4], v[5]), gl.join(v[6], v[7])))
