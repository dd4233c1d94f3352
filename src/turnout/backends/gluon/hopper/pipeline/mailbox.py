"""How a block's scheduler tells the other roles what to work on. Turn t is the block's t-th tile.

racecheck reports a read after a write on the header and on a pair's ticket, which is no race. The scheduler stores,
syncs its warp and arrives on `posted` or `ticketed`, and every reader waits for that. A slot is written again only
after `finished`, which the consumers reach after the producers have filled the tile's last stage. The tool reports a
store that several threads make of one value to one address, whatever barrier follows: `sources`, with one writer a
word, gets no report.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ....common.padding import padded
from ...intrinsics import LANES, sync_warps
from ...tiled.records import CHUNK, WorkTile
from .records import HALF_N, Mailbox

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
FIELDS = gl.constexpr(len(WorkTile._fields))


@gluon.jit
def allocate_barriers(NUMBER: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [NUMBER, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(NUMBER):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_mailbox(CHUNKS: gl.constexpr, BLOCKS: gl.constexpr) -> Mailbox:
    """Parts that no role uses take no memory: Triton gives theirs to other buffers.

    So no barrier may be initialised and left unused. When the GPU switches between processes, its value is written
    back over whatever lies there by then.
    """
    posted = allocate_barriers(2, 1)
    return Mailbox(
        gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], PLAIN),
        gl.allocate_shared_memory(gl.int32, [2, padded(CHUNKS * CHUNK)], PLAIN),
        gl.allocate_shared_memory(gl.float32, [4, HALF_N], PLAIN),
        gl.allocate_shared_memory(gl.float32, [4, HALF_N], PLAIN),
        gl.allocate_shared_memory(gl.float32, [2, 2 * HALF_N], PLAIN),
        gl.allocate_shared_memory(gl.int32, [2, 1], PLAIN),
        allocate_barriers(2, 1) if BLOCKS == 2 else posted,
        posted,
        allocate_barriers(2, 1),
        allocate_barriers(2, 1),
        allocate_barriers(2, 2),
    )


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    sync_warps()  # one thread arrives for all
    mbarrier.arrive(barriers.index(turn & 1))


@gluon.jit
def await_signal(barriers: gl.shared_memory_descriptor, turn: gl.tensor) -> None:
    mbarrier.wait(barriers.index(turn & 1), turn >> 1 & 1)


@gluon.jit
def post(mail: Mailbox, turn: gl.tensor, tile: WorkTile) -> None:
    for i in gl.static_range(FIELDS):
        mail.header.index((turn & 1) * FIELDS + i).store(gl.full([1], tile[i], gl.int32, LANES))
    signal(mail.posted, turn)


@gluon.jit
def await_gemm(mail: Mailbox, turn: gl.tensor) -> gl.tensor:
    """The GEMM of the tile in this turn; one past the last GEMM when no work is left."""
    await_signal(mail.posted, turn)
    return _field(mail, turn, 0)


@gluon.jit
def read(mail: Mailbox, turn: gl.tensor) -> WorkTile:
    gemm, expert, column, first_row, rows, siblings = [_field(mail, turn, i) for i in (0, 1, 2, 3, 4, 5)]
    return WorkTile(
        gemm, expert, column // HALF_N * HALF_N, first_row, rows, siblings
    )  # known alignment gives wide stores


@gluon.jit
def _field(mail: Mailbox, turn: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    everywhere: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return mail.header.index((turn & 1) * FIELDS + INDEX).load(everywhere).item()
