"""The tile loop for weights that are decoded and scaled in registers, whatever their layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .accumulators import as_operand, by_token, count_pieces, piece_tokens, zero_sums
from .records import Ring
from .ring import await_full, release_stage

BLOCK_MS, BLOCK_K = (32, 64, 96, 128), gl.constexpr(128)
DEPTH = gl.constexpr(32)  # decoded at a time


@gluon.jit
def multiply_decoded(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    TERMS: gl.constexpr,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    TILING: gl.constexpr,
    DECODE: gl.constexpr,
) -> gl.tuple:
    """`DECODE` gives the low and the high operand, [64, DEPTH]. Each decode overlaps the products before it."""
    PIECES: gl.constexpr = count_pieces(BLOCK_M)
    sums = zero_sums(BLOCK_M, 16) + zero_sums(BLOCK_M, 16)
    for k in range(steps):
        stage = await_full(ring, step + k)
        issued, fragments = sums, ()
        for part in gl.static_range(BLOCK_K // DEPTH):
            before, issued, decoded = issued, (), DECODE(ring, stage, GROUP, part)
            for i in gl.static_range(2 * PIECES):
                operand = as_operand(decoded[i // PIECES], gl.constexpr(sums[i].type.layout))
                tokens = piece_tokens(ring, stage, BLOCK_M, i % PIECES, 0).slice(part * DEPTH, DEPTH, 1)
                issued += (warpgroup_mma(operand, tokens.permute((1, 0)), before[i], is_async=True),)
                fragments += (operand,)
        sums = warpgroup_mma_wait(0, deps=issued + fragments)[: 2 * PIECES]
        release_stage(ring, step + k, True)
    return by_token(sums, TILING.run)
