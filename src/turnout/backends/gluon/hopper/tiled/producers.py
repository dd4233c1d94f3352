"""The two roles that fill the ring. They are apart so that weights stream in while a tile's inputs are awaited."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...intrinsics import arrive_after_copies, async_load, either, load_acquire, opaque, reinterpret, tma_load
from ...tiled.records import CHUNK, Gemm, Worklist, WorkTile, column_tiles, count, is_shared
from ..pipeline.mailbox import await_gemm, await_signal, read, signal
from ..pipeline.pairs import meet, rank_in_pair
from ..pipeline.records import HALF_N, Mailbox, Ring
from ..pipeline.rewrites import make_policy, note_policy
from ..pipeline.ring import await_empty, stage_of, tokens_in

BURST_ROWS = gl.constexpr(64)  # wider tiles are bound by the tensor cores, and need every stage in flight


@gluon.jit
def produce_weights(
    mail: Mailbox,
    ring: Ring,
    gemms: gl.tuple,
    descriptors: gl.tuple,
    shared: gl.tuple,
    shared_descriptors: gl.tuple,
    work: Worklist,
    LOAD_SCALES: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """One warp. TMA fills what lies beyond a matrix with zeros, so no size has to be a multiple of the tile's."""
    turn, step = 0, 0
    meet(TILING)
    for P in gl.static_range(count(gemms.type)):
        while await_gemm(mail, turn) == P:
            tile, halves = read(mail, turn), descriptors[P]
            own = is_shared(tile, work)
            if gemms[P].fusion.with_shared and own:
                tile = WorkTile(tile.gemm, 0, tile.column, tile.first_row, tile.rows, tile.siblings)
                halves = shared_descriptors[P]
            _copy_weights(mail, ring, turn, step, tile, either(own, shared, gemms)[P], halves, LOAD_SCALES, TILING)
            step += gl.cdiv(either(own, shared, gemms)[P].inputs, TILING.block_k)
            turn += 1
    meet(TILING)


@gluon.jit
def _copy_weights(
    mail: Mailbox,
    ring: Ring,
    turn: gl.tensor,
    step: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    descriptors: gl.tuple,
    LOAD_SCALES: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    BOX: gl.constexpr = descriptors[0].block_type
    LAYOUT: gl.constexpr = descriptors[0].layout
    steps = gl.cdiv(gemm.inputs, TILING.block_k)
    columns = tile.column, tile.column + (0 if gemm.fusion.gated else HALF_N)
    policy = make_policy(tile.siblings == TILING.blocks)
    burst = gl.where(tile.rows <= BURST_ROWS, TILING.burst, 1)
    for first in range(0, steps, burst):
        end = gl.minimum(first + burst, steps)
        for k in range(first, end):
            mbarrier.expect(ring.full.index(await_empty(ring, step + k)), 2 * BOX.nbytes)
        for half in gl.static_range(2):
            for k in range(first, end):
                stage = stage_of(ring, step + k)
                if TILING.input_major:
                    corner = (tile.expert, k * BOX.shape[1], columns[half] // HALF_N * BOX.shape[2], 0)[
                        : len(BOX.shape)
                    ]
                else:
                    corner = tile.expert, columns[half] // (HALF_N // BOX.shape[1]), k * BOX.shape[2]
                target = reinterpret(ring.weights.index(2 * stage + half), BOX.element_ty, BOX.shape, LAYOUT)
                if TILING.blocks == 1 or rank_in_pair() == half:
                    note_policy(policy)
                    tma_load(descriptors[half], corner, ring.full.index(stage), target)
        for k in range(first, end):
            stage = stage_of(ring, step + k)
            if LOAD_SCALES is not None:
                LOAD_SCALES(ring.weight_scales.index(stage), gemm, tile.expert, columns, k, gl.constexpr(TILING.codec))
            arrive_after_copies(ring.full.index(stage))
            if k == gl.maximum(steps - TILING.notice, 0):
                signal(mail.wanted, turn)


@gluon.jit
def produce_tokens(
    mail: Mailbox,
    ring: Ring,
    gemms: gl.tuple,
    scale_strides: gl.tuple,
    shared: gl.tuple,
    shared_strides: gl.tuple,
    work: Worklist,
    TILING: gl.constexpr,
) -> None:
    """Two warps, which copy 16 bytes a thread, as TMA cannot gather."""
    turn, step = 0, 0
    meet(TILING)
    for P in gl.static_range(count(gemms.type)):
        while await_gemm(mail, turn) == P:
            tile = read(mail, turn)
            await_signal(mail.described, turn)
            own = is_shared(tile, work)
            if P > 0:
                columns = column_tiles(either(own, shared, gemms)[0], HALF_N)
                while load_acquire(work.counters + 1 + tile.expert) < tile.siblings * columns:
                    pass
            strides = either(own, shared_strides, scale_strides)[P]
            _copy_rows(mail, ring, turn, step, tile, either(own, shared, gemms)[P], strides, TILING)
            step += gl.cdiv(either(own, shared, gemms)[P].inputs, TILING.block_k)
            turn += 1
    meet(TILING)


@gluon.jit
def _source_rows(
    mail: Mailbox,
    turn: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """The input rows. Past the tile's end the last row repeats, which needs no mask and is never stored."""
    if gemm.fusion.gather:
        rows = mail.sources.index(turn & 1).slice(FIRST, COUNT).load(LAYOUT)
    else:
        rows = tile.first_row + gl.minimum(FIRST + gl.arange(0, COUNT, LAYOUT), tile.rows - 1)
    return rows


@gluon.jit
def _copy_rows(
    mail: Mailbox,
    ring: Ring,
    turn: gl.tensor,
    step: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    scale_strides: gl.tuple,
    TILING: gl.constexpr,
) -> None:
    CHUNKS: gl.constexpr = TILING.block_ms[-1] // CHUNK
    UNIT: gl.constexpr = 128 // gemm.x.dtype.element_ty.primitive_bitwidth  # values in 16 bytes
    COPY: gl.constexpr = gl.BlockedLayout([1, UNIT], [4, 8], [2, 1], [1, 0])
    SCALES: gl.constexpr = gl.BlockedLayout([1], [32], [2], [0])
    column = gl.arange(0, TILING.block_k, gl.SliceLayout(0, COPY))[None, :]
    in_line = column // UNIT % 8  # a thread's place in a 128-byte line
    rest = column // (8 * UNIT) * (8 * UNIT) + column % UNIT  # the same for every thread
    starts = ()  # starts count 16-byte units, so that one register reaches 32 GiB
    for chunk in gl.static_range(CHUNKS):
        rows = _source_rows(mail, turn, tile, gemm, chunk * CHUNK, CHUNK, gl.SliceLayout(1, COPY))[:, None]
        starts += (opaque(rows * (gemm.x_stride // UNIT) + in_line),)
    if gemm.x_scale is not None:
        scale_starts = _source_rows(mail, turn, tile, gemm, 0, CHUNKS * CHUNK, SCALES) * scale_strides[0]

    for k in range(gl.cdiv(gemm.inputs, TILING.block_k)):
        stage = await_empty(ring, step + k)
        inside = column < gemm.inputs - k * TILING.block_k
        if gemm.x_scale is not None:
            async_load(ring.token_scales.index(stage), gemm.x_scale + k * scale_strides[1] + scale_starts)
        for chunk in gl.static_range(CHUNKS):
            if chunk == 0 or chunk * CHUNK < tile.rows:
                for term in gl.static_range(gl.constexpr(gemm.fusion.terms_in)):
                    along = (term * gemm.inputs + k * TILING.block_k) // UNIT
                    source = gemm.x + (starts[chunk] + along).to(gl.int64) * UNIT + rest
                    source = gl.max_contiguous(gl.multiple_of(source, [16, 16]), [1, UNIT])
                    async_load(tokens_in(ring, stage, chunk * CHUNK, CHUNK, term), source, inside)
        arrive_after_copies(ring.full.index(stage))
