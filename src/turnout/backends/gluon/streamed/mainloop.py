"""Weights go from memory straight into mma's registers. A warp's item is 16 rows by 128 inputs, times 8 tokens.

Tensors are [items, ...], with one item for each warp. The order of inputs within an mma is free as long
as both sides agree, so each format takes the one that gives it 16-byte loads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ..formats.mxfp4_packed import GRANULE, STRIP, decode, strip_scales
from ..operands import Matrix

BLOCK = gl.constexpr(128)
TOKENS = gl.constexpr(8)

_SPLIT_WORD = gl.constexpr("mov.b32 {$0, $1}, $2;")
_FP8_TO_FP16 = gl.constexpr("""{ .reg .b16 a, b;
mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }""")
# Every e4m3 value is a bf16 too, so truncating is exact. Triton's own conversion takes a slower unit.
_FP8_TO_BF16 = gl.constexpr("""{ .reg .b16 a, b, h0, h1, h2, h3; .reg .b32 p, q, f0, f1, f2, f3;
mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 p, a; cvt.rn.f16x2.e4m3x2 q, b; mov.b32 {h0, h1}, p; mov.b32 {h2, h3}, q;
cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; cvt.f32.f16 f2, h2; cvt.f32.f16 f3, h3;
prmt.b32 $0, f0, f1, 0x7632; prmt.b32 $1, f2, f3, 0x7632; }""")


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def operand_layout(index: int, warps: int, stored_as: gl.dtype) -> gl.DotOperandLayout:
    neighbours = 2 if stored_as == gl.int32 else 128 // stored_as.primitive_bitwidth
    return gl.DotOperandLayout(index, sums_layout(warps), neighbours)


@gluon.constexpr_function
def totals_layout(warps: int) -> gl.BlockedLayout:
    """All items of an output within one thread."""
    return gl.BlockedLayout([1, 1, 1], [1, 4, 8], [1, warps, 1], [2, 1, 0])


@gluon.jit
def along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0, 1, 2, ... along axis 1 or 2."""
    line = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(3 - AXIS, LAYOUT)))
    return line[None, :].expand_dims(3 - AXIS)


@gluon.jit
def per_item(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)), assert_trivial=True)[:, None, None]


@gluon.jit
def item_numbers() -> gl.tensor:
    return gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, sums_layout(gl.num_warps()))))


@gluon.jit
def load_inputs(rows: gl.tensor, present: gl.tensor, block: gl.tensor, INPUTS: gl.constexpr) -> gl.tuple:
    """Two granules [items, 64, 8], given a pointer to each token's row."""
    LAYOUT: gl.constexpr = rows.type.layout
    granules = ()
    for i in gl.static_range(2):
        start = per_item(block, LAYOUT) * BLOCK + i * GRANULE
        inside = present & (start < INPUTS) if INPUTS % BLOCK and i else present
        values = gl.load(rows + start + along(GRANULE, 1, LAYOUT), inside, 0.0)
        if values.dtype.is_fp8():
            codes = values.to(gl.int8, bitcast=True)
            values = gl.inline_asm_elementwise(_FP8_TO_BF16, "=r,=r,r", [codes], gl.bfloat16, True, 4)
        granules += (values,)
    return granules


@gluon.jit
def load_weights(
    matrix: Matrix, expert: gl.tensor, output: gl.tensor, block: gl.tensor, live: gl.tensor, INPUTS: gl.constexpr
) -> gl.tuple:
    """Two granules of the 16 rows from `output` on, then their scales.

    Nothing is computed from what is loaded, so a loop can load a turn ahead and not stall. Weights are loaded as
    words, because a loop would carry each smaller value in a register of its own.
    """
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [gl.num_warps(), 1, 1], [2, 1, 0])
    PER_WORD: gl.constexpr = 32 // matrix.data.dtype.element_ty.primitive_bitwidth
    expert, row = expert.to(gl.int64), matrix.first + output * matrix.step
    inside = per_item(live, WORDS)
    second_inside = per_item(live & (block * BLOCK + GRANULE < INPUTS), WORDS) if INPUTS % BLOCK else inside
    if PER_WORD == 1:
        start = matrix.data + expert * matrix.expert_stride + (row // STRIP * matrix.row_stride + block * 256)
        words = per_item(start, WORDS) + (along(8, 1, WORDS) * 16 + along(16, 2, WORDS))
        start = strip_scales(matrix, expert, output) + block * 64
        scale_words = per_item(start.to(gl.pointer_type(gl.int32)), WORDS) + along(8, 1, WORDS)
        scales = gl.load(scale_words, inside, 0), gl.load(scale_words + 8, second_inside, 0)
    else:
        start = per_item(matrix.data + expert * matrix.expert_stride + block * BLOCK, WORDS)
        start += (row + along(STRIP, 1, WORDS) * matrix.step).to(gl.int64) * matrix.row_stride
        words = start.to(gl.pointer_type(gl.int32)) + along(GRANULE // PER_WORD, 2, WORDS)
        scales = ()
        if matrix.scale is not None:
            at = row // 128 * matrix.scale_row_stride + block * matrix.scale_block_stride
            scales = (gl.load(matrix.scale + expert * matrix.scale_expert_stride + at, live, 0.0),)
    first = gl.load(words, inside, 0, eviction_policy="evict_first")
    words += 128 if PER_WORD == 1 else GRANULE // PER_WORD
    second = gl.load(words, second_inside, 0, eviction_policy="evict_first")
    return (first, second) + scales  # noqa: RUF005 - a kernel cannot unpack into a tuple


@gluon.jit
def multiply(weights: gl.tuple, inputs: gl.tuple, STORED_AS: gl.constexpr) -> gl.tensor:
    """[items, 16, 8], with the weights' scales applied, except for MXFP4's factor for each output."""
    SUMS: gl.constexpr = sums_layout(gl.num_warps())
    WIDEN: gl.constexpr = _FP8_TO_FP16 if inputs[0].dtype.is_fp16() else _FP8_TO_BF16
    sums = gl.zeros([inputs[0].shape[0], STRIP, TOKENS], gl.float32, SUMS)
    for i in gl.static_range(2):
        if STORED_AS.is_int32():
            values = decode(weights[i], weights[2 + i])
        elif STORED_AS.is_fp8():
            low, high = gl.inline_asm_elementwise(WIDEN, "=r,=r,r", [weights[i]], (gl.int32, gl.int32), True, 1)
            values = _split_words(_alternate(low, high)).to(inputs[i].dtype, bitcast=True)
        else:
            values = _split_words(weights[i]).to(STORED_AS, bitcast=True)
        values = gl.convert_layout(values, operand_layout(0, gl.num_warps(), STORED_AS), assert_trivial=True)
        sums = mma_v2(values, inputs[i], sums)
    if STORED_AS.is_fp8():
        sums *= per_item(weights[2], SUMS)
    return sums


@gluon.jit
def _split_words(words: gl.tensor) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(_SPLIT_WORD, "=h,=h,r", [words], (gl.int16, gl.int16), True, 1)
    return _alternate(low, high)


@gluon.jit
def _alternate(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    return gl.join(even, odd).reshape(even.shape[0], even.shape[1], 2 * even.shape[2])


@gluon.jit
def add_up(sums: gl.tensor) -> gl.tensor:
    """Over the items, in their order. `gl.sum` across warps would spend microseconds on bank conflicts."""
    shared = gl.allocate_shared_memory(gl.float32, sums.shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), sums)
    return gl.sum(shared.load(totals_layout(gl.num_warps())), 0)
