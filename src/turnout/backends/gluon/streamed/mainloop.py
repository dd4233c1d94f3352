"""The product of an item of weights and 8 tokens, and the sum over the warps' items."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..formats.e4m3 import widen_word
from ..formats.strips import mantissas
from ..fragments import GRANULE, ITEM_K, STRIP, along, operand_layout, per_item, sums_layout

TOKENS = gl.constexpr(8)


@gluon.constexpr_function
def totals_layout(warps: int) -> gl.BlockedLayout:
    """All items of an output within one thread."""
    return gl.BlockedLayout([1, 1, 1], [1, 4, 8], [1, warps, 1], [2, 1, 0])


@gluon.jit
def load_inputs(rows: gl.tensor, present: gl.tensor, block: gl.tensor, INPUTS: gl.constexpr) -> gl.tuple:
    """Two granules [items, 64, 8], given a pointer to each token's row."""
    LAYOUT: gl.constexpr = rows.type.layout
    granules = ()
    for i in gl.static_range(2):
        start = per_item(block, LAYOUT) * ITEM_K + i * GRANULE
        inside = present & (start < INPUTS) if INPUTS % ITEM_K and i else present
        values = gl.load(rows + start + along(GRANULE, 1, LAYOUT), inside, 0)
        if values.dtype.is_int():
            values = gl.inline_asm_elementwise(widen_word(gl.bfloat16), "=r,=r,r", [values], gl.bfloat16, True, 4)
        granules += (values,)
    return granules


@gluon.jit
def multiply(weights: gl.tuple, inputs: gl.tuple, DECODE: gl.constexpr, CODEC: gl.constexpr) -> gl.tensor:
    """[items, 16, 8], with the weights' scales applied, except for the factor of each output."""
    SUMS: gl.constexpr = sums_layout(gl.num_warps())
    sums = gl.zeros([inputs[0].shape[0], STRIP, TOKENS], gl.float32, SUMS)
    for i in gl.static_range(2):
        values = DECODE(weights[i], weights[2:], i, inputs[i].dtype, CODEC)
        values = gl.convert_layout(values, operand_layout(0, gl.num_warps(), CODEC.k_width), assert_trivial=True)
        sums = mma_v2(values, inputs[i], sums)
    if CODEC.block_scaled:
        sums *= per_item(weights[2], SUMS)
    if CODEC.split_scales:
        sums *= gl.convert_layout(mantissas(weights[2], CODEC), gl.SliceLayout(2, SUMS), True)[:, :, None]
    return sums


@gluon.jit
def add_up(sums: gl.tensor) -> gl.tensor:
    """Over the items, in their order. `gl.sum` across warps would spend microseconds on bank conflicts."""
    shared = gl.allocate_shared_memory(gl.float32, sums.shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), sums)
    return gl.sum(shared.load(totals_layout(gl.num_warps())), 0)
