"""The queue of tiles that all blocks share. It holds every tile of the first GEMM, then every tile of the second.

A tile depends only on lower tickets, and a ticket is only ever held by a running block, so no block waits for work
that has not started. In each GEMM the shared expert's tiles come first, as they may be the longest.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .records import CHUNK, Gemm, Worklist, WorkTile, column_tiles

WINDOW = gl.constexpr(128)  # experts looked at in one go
BAND = gl.constexpr(16)  # row tiles that run side by side, so that blocks share both weights and rows through L2


@gluon.jit
def take_ticket(work: Worklist) -> gl.tensor:
    return gl.atomic_add(work.counters, 1, sem="relaxed")


@gluon.jit
def count_row_tiles(work: Worklist, CHUNKS: gl.constexpr) -> gl.tensor:
    row_tiles = 0
    for first in range(0, work.experts, WINDOW):
        row_tiles += gl.sum(gl.cdiv(_window(work, first)[1], CHUNKS * CHUNK), 0)
    return row_tiles


@gluon.jit
def _window(work: Worklist, first: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each expert's first sorted row and its number of rows."""
    expert = first + gl.arange(0, WINDOW, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))  # each warp has all
    at, exists = expert + work.lead, expert < work.experts
    if work.bounds is None:
        start, end = gl.zeros_like(at), gl.where(exists, work.rows, 0)
    else:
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
def count_shared_tiles(work: Worklist, shared: Gemm, CHUNKS: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    return gl.cdiv(work.rows // work.per_input_row, CHUNKS * CHUNK) * column_tiles(shared, HALF)


@gluon.jit
def locate(
    work: Worklist,
    item: gl.tensor,
    gemm: Gemm,
    P: gl.constexpr,
    CHUNKS: gl.constexpr,
    HALF: gl.constexpr,
    FILLS: gl.constexpr = False,
    shared: Gemm = None,
) -> WorkTile:
    """Unless it FILLS them, an expert's tiles are of nearly equal width, since a narrow one loads as many weights.

    The `shared` expert's tiles are the items below 0.
    """
    if gemm.fusion.with_shared and item < 0:
        columns, column = column_tiles(shared, HALF), item + count_shared_tiles(work, shared, CHUNKS, HALF)
        expert, first_row, rows = work.experts, 0, work.rows // work.per_input_row
    else:
        columns = column_tiles(gemm, HALF)
        expert, before, first_row, rows = _find_expert(work, item // columns, CHUNKS)
        column = item - before * columns
    tiles = gl.cdiv(rows, CHUNKS * CHUNK)
    if tiles > 1:
        tallest = gl.cdiv(tiles, gl.cdiv(tiles, BAND))
        top = column // (tallest * columns) * tallest
        within, height = column - top * columns, gl.minimum(tallest, tiles - top)
        column, index = within // height, top + within % height
        chunks = gl.cdiv(rows, CHUNK)
        least, wider = CHUNKS if FILLS else chunks // tiles, 0 if FILLS else chunks % tiles
        skipped = (index * least + gl.minimum(index, wider)) * CHUNK
        first_row += skipped
        rows = gl.minimum((least + (index < wider).to(gl.int32)) * CHUNK, rows - skipped)
    column *= HALF if gemm.fusion.gated else 2 * HALF
    return WorkTile(P, expert, column, first_row, rows, tiles)


@gluon.jit
def routes_of(work: Worklist, tile: WorkTile, row: gl.tensor) -> gl.tensor:
    row = tile.first_row + gl.minimum(row, tile.rows - 1)
    if work.routes is not None:
        row = gl.load(work.routes + row)
    return row


@gluon.jit
def clear_ticket(counters: gl.tensor) -> None:
    """For a plan that is used again. A layer's own sort clears the counters in passing."""
    gl.store(counters, 0)
