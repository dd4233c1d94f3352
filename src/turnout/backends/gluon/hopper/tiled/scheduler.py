"""The scheduler: one warp that takes tickets from a queue which all blocks share, and turns them into tiles.

The queue holds every tile of the first GEMM, then every tile of the second. A tile depends only on lower tickets,
and a ticket is only ever held by a running block, so no block waits for work that has not started.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...intrinsics import LANES
from ...operands import FlatMatrix, as_factor
from ..pipeline.mailbox import await_signal, post, signal
from ..pipeline.records import CHUNK, HALF_N, Gemm, Mailbox, Worklist, WorkTile, column_tiles, count

WINDOW = gl.constexpr(128)  # experts looked at in one go
BAND = gl.constexpr(16)  # row tiles that run side by side, so that blocks share both weights and rows through L2
FOURS = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))


@gluon.jit
def schedule(mail: Mailbox, gemms: gl.tuple, work: Worklist, ROW_FACTOR: gl.constexpr, TILING: gl.constexpr) -> None:
    CHUNKS: gl.constexpr = TILING.block_ms[-1] // CHUNK
    ticket = _take_ticket(work)
    row_tiles = 0
    for first in range(0, work.experts, WINDOW):
        row_tiles += gl.sum(gl.cdiv(_window(work, first)[1], CHUNKS * CHUNK), 0)

    turn, begin, pending = 0, 0, -1  # pending: the expert whose count waits for the tile of the turn before
    for P in gl.static_range(count(gemms.type)):
        end = begin + row_tiles * column_tiles(gemms[P])
        while ticket < end:
            tile = _locate(work, ticket - begin, gemms[P], P, CHUNKS)
            post(mail, turn, tile)
            _describe(mail, turn, tile, gemms[P], work, CHUNKS, ROW_FACTOR, gl.constexpr(TILING.codec))
            _retire(mail, turn - 1, work, pending)
            pending = tile.expert if count(gemms.type) > P + 1 else gl.to_tensor(-1)
            await_signal(mail.wanted, turn)  # an earlier ticket could keep work from an idle block
            ticket = _take_ticket(work)
            turn += 1
        begin = end
    post(mail, turn, WorkTile(count(gemms.type), 0, 0, 0, 0, 0))
    _retire(mail, turn - 1, work, pending)


@gluon.jit
def _take_ticket(work: Worklist) -> gl.tensor:
    return gl.atomic_add(work.counters, 1, sem="relaxed")


@gluon.jit
def _retire(mail: Mailbox, turn: gl.tensor, work: Worklist, pending: gl.tensor) -> None:
    """Frees the turn's slot. The release fence waits for the tile's stores, so it is paid here, off the consumers."""
    if turn >= 0:
        await_signal(mail.finished, turn)
        if pending >= 0:
            gl.atomic_add(work.counters + 1 + pending, 1, sem="release")


@gluon.jit
def _window(work: Worklist, first: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each expert's first sorted row and its number of rows."""
    expert = first + gl.arange(0, WINDOW, FOURS)
    at, exists = expert + work.lead, expert < work.experts
    start = gl.maximum(gl.load(work.bounds + at - 1, exists & (at > 0), 0), 0)
    end = gl.minimum(gl.load(work.bounds + at, exists, 0), work.rows)
    return start, gl.maximum(end, start) - start


@gluon.jit
def _find_expert(work: Worklist, row_tile: gl.tensor, CHUNKS: gl.constexpr) -> gl.tuple:
    """The expert that owns a row tile, the row tiles before that expert, its first row, and its rows."""
    expert, before, first_row, rows, first = 0, 0, 0, 0, 0
    while rows == 0:
        starts, counts = _window(work, first)
        tiles = gl.cdiv(counts, CHUNKS * CHUNK)
        ends = before + gl.associative_scan(tiles, 0, _add)
        passed = ends <= row_tile
        owner = ~passed & (ends - tiles <= row_tile)
        expert += gl.sum(passed.to(gl.int32), 0)
        before += gl.sum(gl.where(passed, tiles, 0), 0)
        first_row, rows = gl.sum(gl.where(owner, starts, 0), 0), gl.sum(gl.where(owner, counts, 0), 0)
        first += WINDOW
    return expert, before, first_row, rows


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _locate(work: Worklist, item: gl.tensor, gemm: Gemm, P: gl.constexpr, CHUNKS: gl.constexpr) -> WorkTile:
    """An expert's rows are cut into tiles of nearly equal width, since a narrow tile loads as many weights."""
    columns = column_tiles(gemm)
    expert, before, first_row, rows = _find_expert(work, item // columns, CHUNKS)
    column = item - before * columns
    tiles = gl.cdiv(rows, CHUNKS * CHUNK)
    if tiles > 1:
        tallest = gl.cdiv(tiles, gl.cdiv(tiles, BAND))
        top = column // (tallest * columns) * tallest
        within, height = column - top * columns, gl.minimum(tallest, tiles - top)
        column, index = within // height, top + within % height
        chunks = gl.cdiv(rows, CHUNK)
        least, wider = chunks // tiles, chunks % tiles
        skipped = (index * least + gl.minimum(index, wider)) * CHUNK
        first_row += skipped
        rows = gl.minimum((least + (index < wider).to(gl.int32)) * CHUNK, rows - skipped)
    column *= HALF_N if gemm.fusion.gated else 2 * HALF_N
    return WorkTile(P, expert, column, first_row, rows, tiles)


@gluon.jit
def _describe(
    mail: Mailbox,
    turn: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    CHUNKS: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    CODEC: gl.constexpr,
) -> None:
    """Fetches what the tile needs from far away, a turn ahead, so that no other role waits for it."""
    slot = turn & 1
    routes = ()
    if gemm.fusion.gather:
        for chunk in gl.static_range(CHUNKS):
            row = gl.minimum(chunk * CHUNK + gl.arange(0, CHUNK, LANES), tile.rows - 1)
            routes += (gl.load(work.routes + tile.first_row + row),)
    if not gemm.fusion.transposed:
        second = tile.column + (0 if gemm.fusion.gated else HALF_N)
        _describe_half(mail, 2 * slot, tile.expert, tile.column, gemm.low, gemm, ROW_FACTOR, CODEC)
        _describe_half(mail, 2 * slot + 1, tile.expert, second, gemm.high, gemm, ROW_FACTOR, CODEC)
    for chunk in gl.static_range(len(routes)):
        mail.sources.index(slot * CHUNKS + chunk).store(routes[chunk] // work.per_input_row)
    if gemm.x_factor is not None:
        factors = ()
        for chunk in gl.static_range(CHUNKS):
            if gemm.fusion.gather:
                source = routes[chunk] // work.per_input_row
            else:
                source = tile.first_row + gl.minimum(chunk * CHUNK + gl.arange(0, CHUNK, LANES), tile.rows - 1)
            factors += (gl.load(gemm.x_factor + source),)
        for chunk in gl.static_range(CHUNKS):
            mail.token_factor.index(slot).slice(chunk * CHUNK, CHUNK).store(factors[chunk])
    signal(mail.described, turn)


@gluon.jit
def _describe_half(
    mail: Mailbox,
    slot: gl.tensor,
    expert: gl.tensor,
    column: gl.tensor,
    half: FlatMatrix,
    gemm: Gemm,
    ROW_FACTOR: gl.constexpr,
    CODEC: gl.constexpr,
) -> None:
    column += gl.arange(0, HALF_N, FOURS)
    inside, row = column < gemm.outputs, half.first + column * half.step
    expert = expert.to(gl.int64)
    if CODEC.row_factors:
        loaded = ROW_FACTOR(half, expert, gl.minimum(column, gemm.outputs - 1), gemm.inputs, CODEC)
        mail.factor.index(slot).store(as_factor(loaded, CODEC))
    if half.bias is not None:
        bias = gl.load(half.bias + expert * half.bias_expert_stride + row * half.bias_row_stride, inside, 0.0)
        mail.bias.index(slot).store(bias.to(gl.float32))


@gluon.jit
def hopper_clear_ticket(counters: gl.tensor) -> None:
    """For a plan that is used again. A layer's own sort clears the counters in passing."""
    gl.store(counters, 0)
