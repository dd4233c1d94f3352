"""The two warpgroups that multiply. A format's tile loop gives them pieces of the product to finish."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..pipeline.accumulators import SHARE
from ..pipeline.mailbox import await_phase, await_signal, read, signal
from ..pipeline.records import Mailbox, Phase, Ring, Routes, Tile, count
from .epilogue import finish, finish_transposed, with_factor
from .lora import add_side


@gluon.jit
def multiply_tiles(
    mail: Mailbox,
    ring: Ring,
    phases: gl.tuple,
    work: Routes,
    peaks: gl.shared_memory_descriptor,
    MULTIPLY: gl.constexpr,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    turn, step = 0, 0
    for P in gl.static_range(count(phases.type)):
        while await_phase(mail, turn) == P:
            _multiply_tile(mail, ring, turn, step, read(mail, turn), phases[P], work, peaks, MULTIPLY, TILING, GROUP)
            signal(mail.finished, turn)
            step += gl.cdiv(phases[P].inputs, TILING.step)
            turn += 1


@gluon.jit
def _multiply_tile(
    mail: Mailbox,
    ring: Ring,
    turn: gl.tensor,
    step: gl.tensor,
    tile: Tile,
    phase: Phase,
    work: Routes,
    peaks: gl.shared_memory_descriptor,
    MULTIPLY: gl.constexpr,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    steps = gl.cdiv(phase.inputs, TILING.step)
    for i in gl.static_range(len(TILING.widths)):
        if (tile.rows > (TILING.widths[i - 1] if i else 0)) & (tile.rows <= TILING.widths[i]):
            sums = MULTIPLY(ring, step, steps, phase.recipe.terms_in, GROUP, TILING.widths[i], TILING.run)
            await_signal(mail.described, turn)
            if len(phase.recipe.ranks) > 0:
                sums = _add_sides(sums, mail, turn, tile, phase, work, GROUP, TILING.together)
            lows, highs = sums[: len(sums) // 2], sums[len(sums) // 2 :]
            for j in gl.static_range(len(lows)):
                if phase.recipe.transposed:
                    finish_transposed(
                        lows[j], highs[j], tile, phase, work, GROUP, j * lows[0].shape[0], TILING.together
                    )
                else:
                    finish(lows[j], highs[j], mail, turn, tile, phase, work, peaks, GROUP, j * lows[0].shape[0])


@gluon.jit
def _add_sides(
    sums: gl.tuple,
    mail: Mailbox,
    turn: gl.tensor,
    tile: Tile,
    phase: Phase,
    work: Routes,
    GROUP: gl.constexpr,
    TOGETHER: gl.constexpr,
) -> gl.tuple:
    if phase.low.data.dtype.element_ty == gl.int32 and not phase.recipe.transposed:
        scaled = ()
        for i in gl.static_range(len(sums)):
            scaled += (with_factor(sums[i], mail, 2 * (turn & 1) + 2 * i // len(sums), GROUP * SHARE),)
        sums = scaled
    for i in gl.static_range(len(phase.recipe.ranks)):
        sums = add_side(sums, phase.sides[i], phase.recipe.ranks[i], tile, phase, work, GROUP, TOGETHER)
    return sums
