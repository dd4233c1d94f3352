"""Weights go from memory straight into mma's registers. A warp's item is 16 rows by 128 inputs, times 8 tokens.

Tensors are [items, ...], with the items dealt out to the warps. The order of inputs within an mma is free as long
as both sides agree, so each format takes the one that gives it 16-byte loads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ..mxfp4 import GRANULE, STRIP, decode, load_row_factors
from ..operands import Matrix

BLOCK = gl.constexpr(128)
TOKENS = gl.constexpr(8)

# Every e4m3 value is a bf16 too, so truncating is exact. Triton's own conversion takes a slower unit.
_FP8_TO_BF16 = gl.constexpr("""{ .reg .b16 a, b, h0, h1, h2, h3; .reg .b32 p, q, f0, f1, f2, f3;
mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 p, a; cvt.rn.f16x2.e4m3x2 q, b; mov.b32 {h0, h1}, p; mov.b32 {h2, h3}, q;
cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; cvt.f32.f16 f2, h2; cvt.f32.f16 f3, h3;
prmt.b32 $0, f0, f1, 0x7632; prmt.b32 $1, f2, f3, 0x7632; }""")


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def result_layout(warps: int) -> gl.SliceLayout:
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1, 1], [1, 4, 8], [1, warps, 1], [2, 1, 0]))


@gluon.constexpr_function
def operand_layout(index: int, warps: int, stored_as: gl.dtype) -> gl.DotOperandLayout:
    neighbours = 2 if stored_as == gl.int32 else 128 // stored_as.primitive_bitwidth
    return gl.DotOperandLayout(index, sums_layout(warps), neighbours)


@gluon.jit
def along(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """0, 1, 2, ... along axis 1 or 2."""
    line = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(3 - AXIS, LAYOUT)))
    return line[None, :].expand_dims(3 - AXIS)


@gluon.jit
def per_item(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)), assert_trivial=True)[:, None, None]


@gluon.jit
def item_numbers(ITEMS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ITEMS, gl.SliceLayout(1, gl.SliceLayout(2, sums_layout(gl.num_warps()))))


@gluon.jit
def _widen(values: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if values.dtype.is_fp8() and gl.bfloat16 == DTYPE:
        wide = gl.inline_asm_elementwise(_FP8_TO_BF16, "=r,=r,r", [values.to(gl.int8, bitcast=True)], gl.bfloat16, True, 4)
    else:
        wide = values.to(DTYPE)
    return wide


@gluon.jit
def load_inputs(rows: gl.tensor, present: gl.tensor, block: gl.tensor, INPUTS: gl.constexpr) -> gl.tuple:
    """Two granules [items, 64, 8], given a pointer to each token's row."""
    LAYOUT: gl.constexpr = rows.type.layout
    granules = ()
    for i in gl.static_range(2):
        start = per_item(block, LAYOUT) * BLOCK + i * GRANULE
        inside = present & (start < INPUTS) if INPUTS % BLOCK and i else present
        values = gl.load(rows + start + along(GRANULE, 1, LAYOUT), inside, 0.0)
        granules += (_widen(values, gl.float16 if values.dtype == gl.float16 else gl.bfloat16),)
    return granules


@gluon.jit
def load_weights(
    matrix: Matrix, expert: gl.tensor, output: gl.tensor, block: gl.tensor, live: gl.tensor, INPUTS: gl.constexpr
) -> gl.tuple:
    """What `multiply` needs for the 16 rows from `output` on. Loading stands apart, so that it can be done early."""
    SUMS: gl.constexpr = sums_layout(gl.num_warps())
    STORED_AS: gl.constexpr = matrix.data.dtype.element_ty
    row = matrix.first + output * matrix.step
    expert = expert.to(gl.int64)
    loaded = ()
    if gl.int32 == STORED_AS:
        WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [gl.num_warps(), 1, 1], [2, 1, 0])
        words = matrix.data + expert * matrix.strides[0] + (row // STRIP * matrix.strides[1] + block * 256)
        scales = matrix.scale + expert * matrix.scale_strides[0] + (row // STRIP * matrix.scale_strides[1] + block * 64)
        words, scales = per_item(words, WORDS), per_item(scales.to(gl.pointer_type(gl.int32)), WORDS)
        for i in gl.static_range(2):
            inside = per_item(live & (block * BLOCK + GRANULE < INPUTS) if INPUTS % BLOCK and i else live, WORDS)
            at = i * 128 + along(8, 1, WORDS) * 16 + along(16, 2, WORDS)
            loaded += (
                gl.load(words + at, inside, 0, eviction_policy="evict_first"),
                gl.load(scales + i * 8 + along(8, 1, WORDS), inside, 0),
            )
        rows = row + along(STRIP, 1, SUMS)
        loaded += (load_row_factors(matrix, per_item(expert, SUMS), rows, INPUTS, per_item(live, SUMS)),)
    else:
        LAYOUT: gl.constexpr = operand_layout(0, gl.num_warps(), STORED_AS)
        corner = per_item(matrix.data + expert * matrix.strides[0] + block * BLOCK, LAYOUT)
        corner += (row + along(STRIP, 1, LAYOUT) * matrix.step).to(gl.int64) * matrix.strides[1]
        for i in gl.static_range(2):
            inside = per_item(live & (block * BLOCK + GRANULE < INPUTS) if INPUTS % BLOCK and i else live, LAYOUT)
            loaded += (gl.load(corner + i * GRANULE + along(GRANULE, 2, LAYOUT), inside, 0.0, eviction_policy="evict_first"),)
        if matrix.scale is not None:
            at = row // 128 * matrix.scale_strides[1] + block * matrix.scale_strides[2]
            loaded += (per_item(gl.load(matrix.scale + expert * matrix.scale_strides[0] + at, live, 0.0), SUMS),)
    return loaded


@gluon.jit
def multiply(weights: gl.tuple, inputs: gl.tuple) -> gl.tensor:
    """[items, 16, 8], with the weights' scales applied."""
    SUMS: gl.constexpr = sums_layout(gl.num_warps())
    sums = gl.zeros([inputs[0].shape[0], STRIP, TOKENS], gl.float32, SUMS)
    for i in gl.static_range(2):
        if weights[0].dtype == gl.int32:
            values = decode(weights[2 * i], weights[2 * i + 1])
            values = gl.convert_layout(values, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
        else:
            values = _widen(weights[i], inputs[i].dtype)
        sums = mma_v2(values, inputs[i], sums)
    if len(weights) > 2:
        sums *= weights[len(weights) - 1]
    return sums


@gluon.jit
def add_up(sums: gl.tensor) -> gl.tensor:
    """Over the items, in their order. `gl.sum` would spend microseconds on bank conflicts."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    return gl.sum(gl.allocate_shared_memory(gl.float32, sums.shape, PLAIN, sums).load(gl.constexpr(result_layout(gl.num_warps()).parent)), 0)
