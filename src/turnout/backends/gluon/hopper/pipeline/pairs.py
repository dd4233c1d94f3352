"""Two blocks as a cluster, which takes one ticket for a tile of twice the rows.

Each block multiplies half of the rows, and loads half of the weights into the rings of both, which spares L2 a third
of its reads. A stage is free once all four warpgroups have released it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...intrinsics import LANES, run
from ...tiled.queue import take_ticket
from ...tiled.records import CHUNK, Worklist, WorkTile
from .mailbox import await_signal, signal
from .records import Mailbox
from .rewrites import note_both_blocks


@gluon.jit
def rank_in_pair() -> gl.tensor:
    return gl.program_id(0) & 1


@gluon.jit
def meet(TILING: gl.constexpr) -> None:
    """Every role does so first and last, as a block's shared memory may be touched only in between."""
    if TILING.blocks == 2:
        run("barrier.cluster.arrive; barrier.cluster.wait;")


@gluon.jit
def common_ticket(mail: Mailbox, turn: gl.tensor, work: Worklist, TILING: gl.constexpr) -> gl.tensor:
    """A slot is written again once its tile is finished, which took the other block's weights, and so its ticket."""
    if TILING.blocks == 1:
        return take_ticket(work)
    else:
        if rank_in_pair() == 0:
            taken = gl.full([1], take_ticket(work), gl.int32, LANES)
            note_both_blocks()
            mail.ticket.index(turn & 1).store(taken)
            run("fence.acq_rel.cluster;")
            note_both_blocks()
            signal(mail.ticketed, turn)
        await_signal(mail.ticketed, turn)
        run("fence.acquire.sync_restrict::shared::cluster.cluster;")
        return mail.ticket.index(turn & 1).load(LANES).item()


@gluon.jit
def own_rows(tile: WorkTile, TILING: gl.constexpr) -> WorkTile:
    """Both blocks take a lone chunk, and store the same bits."""
    if TILING.blocks == 1:
        return tile
    else:
        first = gl.minimum(gl.cdiv(tile.rows, 2 * CHUNK) * CHUNK, tile.rows)
        is_second = (rank_in_pair() == 1) & (first < tile.rows)
        first_row, rows = tile.first_row + gl.where(is_second, first, 0), gl.where(is_second, tile.rows - first, first)
        return WorkTile(tile.gemm, tile.expert, tile.column, first_row, rows, 2 * tile.siblings)
