"""The loop that both formats share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .accumulators import as_operand, by_token, count_pieces, piece_tokens, zero_sums
from .records import Ring
from .ring import await_full, hand_back

WIDTHS, STEP = (32, 64, 96, 128), gl.constexpr(128)
DEPTH = gl.constexpr(32)  # decoded at a time


@gluon.jit
def multiply_decoded(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    DECODE: gl.constexpr,
    GROUP: gl.constexpr,
    WIDTH: gl.constexpr,
    RUN: gl.constexpr,
) -> gl.tuple:
    """`DECODE` gives the low and the high operand, [64, DEPTH]. Each decode overlaps the products before it."""
    PIECES: gl.constexpr = count_pieces(WIDTH)
    sums = zero_sums(WIDTH, 16) + zero_sums(WIDTH, 16)
    for k in range(steps):
        stage = await_full(ring, step + k)
        issued, fragments = sums, ()
        for part in gl.static_range(STEP // DEPTH):
            before, issued, decoded = issued, (), DECODE(ring, stage, GROUP, part)
            for i in gl.static_range(2 * PIECES):
                operand = as_operand(decoded[i // PIECES], gl.constexpr(sums[i].type.layout))
                tokens = piece_tokens(ring, stage, WIDTH, i % PIECES, 0).slice(part * DEPTH, DEPTH, 1)
                issued += (warpgroup_mma(operand, tokens.permute((1, 0)), before[i], is_async=True),)
                fragments += (operand,)
        sums = warpgroup_mma_wait(0, deps=issued + fragments)[: 2 * PIECES]
        hand_back(ring, step + k, True)
    return by_token(sums, RUN)
