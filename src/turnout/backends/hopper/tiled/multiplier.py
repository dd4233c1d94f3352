"""The two warpgroups that multiply. A format's tile loop gives them pieces of the product to finish."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .epilogue import finish, store
from .mailbox import await_phase, await_signal, read, signal
from .records import HALF, Mailbox, Phase, Ring, Routes, Tile, count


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
            if phase.recipe.transposed:
                for j in gl.static_range(len(sums)):
                    store(sums[j], None, j * sums[0].shape[0], GROUP * HALF, tile, phase, work, peaks, GROUP)
            else:
                lows, highs = sums[: len(sums) // 2], sums[len(sums) // 2 :]
                for j in gl.static_range(len(lows)):
                    finish(lows[j], highs[j], mail, turn, tile, phase, work, peaks, GROUP, j * lows[0].shape[0])
