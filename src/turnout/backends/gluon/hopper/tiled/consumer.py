"""The two warpgroups that multiply. A format's tile loop gives them pieces of the product to finish."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..pipeline.accumulators import SHARE
from ..pipeline.mailbox import await_gemm, await_signal, read, signal
from ..pipeline.records import HALF_N, Gemm, Mailbox, Ring, Worklist, WorkTile, count
from .epilogue import finish, finish_transposed, with_factor
from .lora import add_lora_term


@gluon.jit
def consume_tiles(
    mail: Mailbox,
    ring: Ring,
    gemms: gl.tuple,
    work: Worklist,
    row_max: gl.shared_memory_descriptor,
    MULTIPLY: gl.constexpr,
    DECODE: gl.constexpr,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    turn, step = 0, 0
    for P in gl.static_range(count(gemms.type)):
        while await_gemm(mail, turn) == P:
            _multiply_tile(
                mail, ring, turn, step, read(mail, turn), gemms[P], work, row_max, MULTIPLY, DECODE, TILING, GROUP
            )
            signal(mail.finished, turn)
            step += gl.cdiv(gemms[P].inputs, TILING.block_k)
            turn += 1


@gluon.jit
def _multiply_tile(
    mail: Mailbox,
    ring: Ring,
    turn: gl.tensor,
    step: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    row_max: gl.shared_memory_descriptor,
    MULTIPLY: gl.constexpr,
    DECODE: gl.constexpr,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    steps = gl.cdiv(gemm.inputs, TILING.block_k)
    for i in gl.static_range(len(TILING.block_ms)):
        if (tile.rows > (TILING.block_ms[i - 1] if i else 0)) & (tile.rows <= TILING.block_ms[i]):
            sums = MULTIPLY(ring, step, steps, gemm.fusion.terms_in, GROUP, TILING.block_ms[i], TILING, DECODE)
            await_signal(mail.described, turn)
            if len(gemm.fusion.ranks) > 0:
                sums = _add_lora(sums, mail, turn, tile, gemm, work, GROUP, TILING)
            lows, highs = sums[: len(sums) // 2], sums[len(sums) // 2 :]
            for j in gl.static_range(len(lows)):
                if gemm.fusion.transposed:
                    finish_transposed(lows[j], highs[j], tile, gemm, work, GROUP, j * lows[0].shape[0], TILING.together)
                else:
                    finish(
                        lows[j],
                        highs[j],
                        mail,
                        turn,
                        tile,
                        gemm,
                        work,
                        row_max,
                        GROUP,
                        j * lows[0].shape[0],
                        TILING.codec.row_factors,
                    )


@gluon.jit
def _add_lora(
    sums: gl.tuple,
    mail: Mailbox,
    turn: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    GROUP: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    if TILING.codec.row_factors and not gemm.fusion.transposed:  # LoRA's share must not get them
        COLUMN: gl.constexpr = 0 if sums[0].shape[1] == HALF_N else GROUP * SHARE
        scaled = ()
        for i in gl.static_range(len(sums)):
            scaled += (with_factor(sums[i], mail, 2 * (turn & 1) + 2 * i // len(sums), COLUMN),)
        sums = scaled
    for i in gl.static_range(len(gemm.fusion.ranks)):
        sums = add_lora_term(sums, gemm.lora[i], gemm.fusion.ranks[i], tile, gemm, work, GROUP, TILING.together)
    return sums
