"""The two warpgroups that multiply. A format's tile loop gives them the product to finish.

Compiling takes as long as the code is. So both GEMMs share the loop of each width, and the widths share an epilogue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...intrinsics import either, run
from ...tiled.records import CHUNK, Gemm, Worklist, WorkTile, count, is_shared
from ..pipeline.accumulators import SHARE, as_chunks
from ..pipeline.mailbox import await_gemm, await_signal, read, signal
from ..pipeline.pairs import meet
from ..pipeline.records import HALF_N, Mailbox, Ring, Tiling
from ..pipeline.ring import await_full, release_stage
from .activation_gradient import finish_backward
from .epilogue import finish, finish_transposed, with_factor
from .lora import add_lora_term


@gluon.constexpr_function
def _last_alike(tiling: Tiling, index: int) -> int:
    """The widest of a family: the widths that share an epilogue."""
    widths = tiling.block_ms
    while index + 1 < len(widths) and not {widths[index], widths[index + 1]} & {*tiling.unchunked}:
        index += 1
    return index


@gluon.constexpr_function
def _begins_a_family(tiling: Tiling, index: int) -> bool:
    return index == 0 or _last_alike(tiling, index - 1) < index


@gluon.jit
def consume_tiles(
    mail: Mailbox,
    ring: Ring,
    gemms: gl.tuple,
    shared: gl.tuple,
    work: Worklist,
    row_max: gl.shared_memory_descriptor,
    MULTIPLY: gl.constexpr,
    DECODE: gl.constexpr,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    GEMMS: gl.constexpr = count(gemms.type)
    ALIKE: gl.constexpr = GEMMS if gemms[0].fusion.terms_in == gemms[GEMMS - 1].fusion.terms_in else 1
    SPLITS_OUTPUTS: gl.constexpr = gemms[0].x_scale is None and not gemms[0].fusion.transposed  # in each half
    turn, step = 0, 0
    meet(TILING)
    for P in gl.static_range(0, GEMMS, ALIKE):
        while await_gemm(mail, turn) < P + ALIKE:
            tile = read(mail, turn)
            inputs, outputs = _sizes(tile, either(is_shared(tile, work), shared, gemms))
            # A path around the loop would cost a second set of zeros.
            steps = gl.maximum(gl.cdiv(inputs, TILING.block_k), 1)
            rows = tile.rows
            if GROUP == 1 and SPLITS_OUTPUTS and tile.column + SHARE >= outputs:  # a last tile has none for it
                rows = 0
                for k in range(steps):
                    await_full(ring, step + k)
                    release_stage(ring, step + k, True)
            for i in gl.static_range(len(TILING.block_ms)):
                if _begins_a_family(TILING, i):
                    least, most = TILING.block_ms[i - 1] if i else 0, TILING.block_ms[_last_alike(TILING, i)]
                    if (rows > least) & (rows <= most):
                        sums = _multiply(ring, step, steps, tile.rows, gemms[P], MULTIPLY, DECODE, TILING, GROUP, i)
                        await_signal(mail.described, turn)
                        for Q in gl.static_range(P, P + ALIKE):
                            if ALIKE == 1 or tile.gemm == Q:
                                _finish_tile(
                                    sums,
                                    mail,
                                    turn,
                                    tile,
                                    either(is_shared(tile, work), shared, gemms)[Q],
                                    work,
                                    row_max,
                                    TILING,
                                    GROUP,
                                )
            signal(mail.finished, turn)
            step += steps
            turn += 1
    meet(TILING)


@gluon.jit
def _sizes(tile: WorkTile, gemms: gl.tuple) -> gl.tuple:
    """The inputs and the outputs of the tile's GEMM."""
    LAST: gl.constexpr = count(gemms.type) - 1
    return either(tile.gemm == 0, (gemms[0].inputs, gemms[0].outputs), (gemms[LAST].inputs, gemms[LAST].outputs))


@gluon.jit
def _multiply(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    rows: gl.tensor,
    gemm: Gemm,
    MULTIPLY: gl.constexpr,
    DECODE: gl.constexpr,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
    I: gl.constexpr,
) -> gl.tuple:
    """By the first width, from the I-th on, that holds the rows. The sums have the type of the family's widest."""
    WIDTH: gl.constexpr = TILING.block_ms[I]
    WIDEST: gl.constexpr = TILING.block_ms[_last_alike(TILING, I)]
    if WIDTH == WIDEST or rows <= WIDTH:
        sums = MULTIPLY(ring, step, steps, gemm.fusion.terms_in, GROUP, WIDTH, TILING, DECODE)
        if WIDTH < WIDEST or not _begins_a_family(TILING, I):
            run("")  # gives the loop an exit of its own, or the zeros are written in its every step
            sums = as_chunks(sums[: len(sums) // 2], WIDEST) + as_chunks(sums[len(sums) // 2 :], WIDEST)
    else:
        sums = _multiply(ring, step, steps, rows, gemm, MULTIPLY, DECODE, TILING, GROUP, I + 1)
    return sums


@gluon.jit
def _finish_tile(
    sums: gl.tuple,
    mail: Mailbox,
    turn: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    row_max: gl.shared_memory_descriptor,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    if len(gemm.fusion.ranks) > 0:
        sums = _add_lora(sums, mail, turn, tile, gemm, work, GROUP, TILING)
    lows, highs = sums[: len(sums) // 2], sums[len(sums) // 2 :]
    if gemm.fusion.back_through is not None:
        finish_backward(lows, highs, tile, gemm, work, GROUP)
        return
    for j in gl.static_range(len(lows)):
        if j == 0 or tile.rows > j * CHUNK:
            if gemm.fusion.transposed:
                finish_transposed(lows[j], highs[j], tile, gemm, work, GROUP, j * CHUNK, TILING.together)
            else:
                finish(lows[j], highs[j], mail, turn, tile, gemm, work, row_max, GROUP, j * CHUNK, TILING)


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
