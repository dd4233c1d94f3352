"""The operands of mma, 32 inputs deep. Weights are on its 16-row side, and each warp has rows of its own."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..fragments import GRANULE, STRIP
from ..intrinsics import opaque


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Of [weight rows, tokens]."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.jit
def weight_operands(
    halves: gl.tuple, STEP: gl.constexpr, DTYPE: gl.constexpr, DECODE: gl.constexpr, CODEC: gl.constexpr
) -> gl.tuple:
    """One of an item's four steps, for the low and the high half. The compiler drops the rest of the granule."""
    operands = ()
    for half in gl.static_range(2):
        words = halves[half][STEP // 2]
        if STEP % 2:  # or both steps would be decoded at once, into twice the registers
            words = opaque(words)
        values = DECODE(words, halves[half][2:], STEP // 2, DTYPE, CODEC)
        granule = _as_operand(_in_pairs(values.reshape(values.shape[0] * STRIP, GRANULE), CODEC), 0)
        operands += (_as_operand(_halve(granule)[STEP % 2], 0),)
    return operands


@gluon.jit
def token_operand(
    buffers: gl.shared_memory_descriptor, turn: gl.tensor, HALF: gl.constexpr, CODEC: gl.constexpr
) -> gl.tensor:
    """One half of a chunk's granule. The compiler drops the loads of the other."""
    buffer = buffers.index(turn + 2 * HALF & 1)  # if it could see that they are one, Triton 3.8 would load both at once
    granule = buffer.permute((1, 0)).load(gl.DotOperandLayout(1, product_layout(gl.num_warps()), CODEC.k_width))
    granule = _as_operand(_in_pairs(granule.permute(1, 0), CODEC).permute(1, 0), 1)
    return _as_operand(_halve(granule.permute(1, 0))[HALF].permute(1, 0), 1)


@gluon.jit
def _in_pairs(granule: gl.tensor, CODEC: gl.constexpr) -> gl.tensor:
    """Renumbers the inputs, so that an mma takes registers that were loaded side by side. Triton would move them."""
    K_WIDTH: gl.constexpr = CODEC.k_width
    by_lane = granule.reshape(granule.shape[0], GRANULE // (4 * K_WIDTH), 4, K_WIDTH // 2, 2)
    return by_lane.permute(0, 1, 3, 2, 4).reshape(granule.shape)


@gluon.jit
def _halve(granule: gl.tensor) -> gl.tuple:
    return gl.split(granule.reshape(granule.shape[0], 2, GRANULE // 2).permute(0, 2, 1))


@gluon.jit
def _as_operand(values: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, gl.DotOperandLayout(INDEX, product_layout(gl.num_warps()), 2), assert_trivial=True)
