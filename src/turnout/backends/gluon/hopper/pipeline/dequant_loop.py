"""The tile loop for weights that are decoded and scaled in registers, whatever their layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .accumulators import as_operand, by_token, piece_tokens, zero_sums
from .records import Ring, Tiling
from .rewrites import begin_pieces, end_pieces
from .ring import await_full, release_stage

BLOCK_K = gl.constexpr(128)
DECODED = Tiling((64, 128), BLOCK_K.value, 4, input_major=True, fills=True)  # each width takes seconds to compile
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
    sums = zero_sums(ring, BLOCK_M) + zero_sums(ring, BLOCK_M)
    PIECES: gl.constexpr = len(sums) // 2
    for k in range(steps):
        stage = await_full(ring, step + k)
        issued, fragments = sums, ()
        for part in gl.static_range(BLOCK_K // DEPTH):
            before, issued, tokens, decoded = issued, (), (), DECODE(ring, stage, GROUP, part)
            for i in gl.static_range(PIECES):
                tokens += (piece_tokens(ring, stage, BLOCK_M, i, 0).slice(part * DEPTH, DEPTH, 1).permute((1, 0)),)
            for half in gl.static_range(2):
                begin_pieces()
                for i in gl.static_range(PIECES):
                    operand = as_operand(decoded[half], gl.constexpr(sums[i].type.layout))
                    issued += (warpgroup_mma(operand, tokens[i], before[half * PIECES + i], is_async=True),)
                    fragments += (operand,)
                end_pieces()
        sums = warpgroup_mma_wait(0, deps=issued + fragments)[: 2 * PIECES]
        release_stage(ring, step + k, True)
    return by_token(sums)
