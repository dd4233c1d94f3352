"""The scheduler: one warp that takes tickets from the queue, and describes their tiles to the other roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...intrinsics import LANES, either
from ...operands import FlatMatrix, as_factor
from ...tiled.queue import count_row_tiles, count_shared_tiles, locate
from ...tiled.records import CHUNK, Gemm, Worklist, WorkTile, column_tiles, count, is_shared
from ..pipeline.mailbox import await_signal, post, signal
from ..pipeline.pairs import common_ticket, meet, own_rows
from ..pipeline.records import HALF_N, Mailbox

FOURS = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))


@gluon.jit
def schedule(
    mail: Mailbox, gemms: gl.tuple, shared: gl.tuple, work: Worklist, ROW_FACTOR: gl.constexpr, TILING: gl.constexpr
) -> None:
    CHUNKS: gl.constexpr = TILING.block_ms[-1] // CHUNK
    CODEC: gl.constexpr = gl.constexpr(TILING.codec)
    SPAN: gl.constexpr = CHUNKS * TILING.blocks
    meet(TILING)
    ticket = common_ticket(mail, 0, work, TILING)
    row_tiles = count_row_tiles(work, SPAN)

    turn, begin, pending = 0, 0, -1  # pending: the expert whose count waits for the tile of the turn before
    for P in gl.static_range(count(gemms.type)):
        if gemms[P].fusion.with_shared:
            begin += count_shared_tiles(work, shared[P], SPAN, HALF_N)
        end = begin + row_tiles * column_tiles(gemms[P], HALF_N)
        while ticket < end:
            tile = locate(
                *(work, ticket - begin, gemms[P], P, SPAN, HALF_N, TILING.fills),
                shared[P] if gemms[P].fusion.with_shared else None,
            )
            tile = own_rows(tile, TILING)
            post(mail, turn, tile)
            _describe(
                mail, turn, tile, either(is_shared(tile, work), shared, gemms)[P], work, CHUNKS, ROW_FACTOR, CODEC
            )
            _retire(mail, turn - 1, work, pending)
            pending = tile.expert if count(gemms.type) > P + 1 else gl.to_tensor(-1)
            await_signal(mail.wanted, turn)  # an earlier ticket could keep work from an idle block
            turn += 1
            ticket = common_ticket(mail, turn, work, TILING)
        begin = end
    post(mail, turn, WorkTile(count(gemms.type), 0, 0, 0, 0, 0))
    _retire(mail, turn - 1, work, pending)
    meet(TILING)


@gluon.jit
def _retire(mail: Mailbox, turn: gl.tensor, work: Worklist, pending: gl.tensor) -> None:
    """Frees the turn's slot. The release fence waits for the tile's stores, so it is paid here, off the consumers."""
    if turn >= 0:
        await_signal(mail.finished, turn)
        if pending >= 0:
            gl.atomic_add(work.counters + 1 + pending, 1, sem="release")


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
    slot, expert = turn & 1, tile.expert
    if gemm.fusion.with_shared:
        expert = gl.where(is_shared(tile, work), 0, expert)
    routes = ()
    if gemm.fusion.gather:
        for chunk in gl.static_range(CHUNKS):
            row = gl.minimum(chunk * CHUNK + gl.arange(0, CHUNK, LANES), tile.rows - 1)
            route = gl.load(work.routes + tile.first_row + row)
            if gemm.fusion.with_shared:
                route = gl.where(is_shared(tile, work), (tile.first_row + row) * work.per_input_row, route)
            routes += (route,)
    if not gemm.fusion.transposed:
        second = tile.column + (0 if gemm.fusion.gated else HALF_N)
        _describe_half(mail, 2 * slot, expert, tile.column, gemm.low, gemm, ROW_FACTOR, CODEC)
        _describe_half(mail, 2 * slot + 1, expert, second, gemm.high, gemm, ROW_FACTOR, CODEC)
    for chunk in gl.static_range(len(routes)):
        mail.sources.index(slot).slice(chunk * CHUNK, CHUNK).store(routes[chunk] // work.per_input_row)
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
