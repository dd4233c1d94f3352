"""Layouts in which weights go from memory straight into mma's registers. A warp's item is 16 rows by 128 inputs.

Tensors are [items, ...], with one item for each warp. The order of inputs within an mma is free as long
as both sides agree, so each format takes the one that gives it 16-byte loads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...formats import strips

STRIP, GRANULE = gl.constexpr(strips.STRIP), gl.constexpr(strips.GRANULE)
ITEM_K = gl.constexpr(128)


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def operand_layout(index: int, warps: int, k_width: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, sums_layout(warps), k_width)


@gluon.constexpr_function
def words_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 4], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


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
def load_granules(
    words: gl.tensor, APART: gl.constexpr, block: gl.tensor, live: gl.tensor, INPUTS: gl.constexpr, CODEC: gl.constexpr
) -> gl.tuple:
    """An item's two. As words, because a loop would carry each smaller value in a register of its own."""
    LAYOUT: gl.constexpr = words.type.layout
    POLICY: gl.constexpr = "evict_first" if CODEC.read_once else ""
    granules = ()
    for i in gl.static_range(2):
        inside = per_item(live & (block * ITEM_K + GRANULE < INPUTS) if i and INPUTS % ITEM_K else live, LAYOUT)
        if INPUTS % GRANULE:  # only rows, never strips, end within a granule
            within = along(APART, 2, LAYOUT) // 4 * (4 * GRANULE // APART)
            inside &= per_item(block, LAYOUT) * ITEM_K + i * GRANULE + within < INPUTS
        granules += (gl.load(words + i * APART, inside, 0, eviction_policy=POLICY),)
    return granules


@gluon.jit
def split_words(words: gl.tensor) -> gl.tensor:
    low, high = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), True, 1)
    return alternate(low, high)


@gluon.jit
def alternate(even: gl.tensor, odd: gl.tensor) -> gl.tensor:
    return gl.join(even, odd).reshape(even.shape[0], even.shape[1], 2 * even.shape[2])
