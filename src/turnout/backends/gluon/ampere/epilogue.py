"""From a tile's sums to memory: factors, route weight, bias and activation."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.activations import activate, activate_ungated
from ..operands import as_factor, load_row_terms
from ..tiled.queue import routes_of
from ..tiled.records import Gemm, Worklist, WorkTile
from .tilings import HALF_N
from .tokens import rows_layout, source_rows


@gluon.jit
def finish(
    sums: gl.tuple,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    ROW_FACTOR: gl.constexpr,
    PRODUCT: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """`sums` has the low and the high half of each chunk, as [outputs, tokens]."""
    CODEC: gl.constexpr = PRODUCT.codec
    low = tile.column + gl.arange(0, HALF_N, gl.SliceLayout(1, sums[0].type.layout))[:, None]
    high = low + (0 if gemm.fusion.gated else HALF_N)
    terms = (
        load_row_terms(gemm.low, tile.expert, gl.minimum(low, gemm.outputs - 1), PRODUCT.inputs, ROW_FACTOR, CODEC),
        load_row_terms(gemm.high, tile.expert, gl.minimum(high, gemm.outputs - 1), PRODUCT.inputs, ROW_FACTOR, CODEC),
    )
    for chunk in gl.static_range(len(sums) // 2):
        if chunk == 0 or tile.rows > chunk * TILING.chunk:
            _finish_chunk(sums[2 * chunk : 2 * chunk + 2], terms, chunk * TILING.chunk, tile, gemm, work, CODEC)


@gluon.jit
def _finish_chunk(
    sums: gl.tuple, terms: gl.tuple, ROW: gl.constexpr, tile: WorkTile, gemm: Gemm, work: Worklist, CODEC: gl.constexpr
) -> None:
    FUSION: gl.constexpr = gemm.fusion
    row = ROW + gl.arange(0, sums[0].shape[1], gl.SliceLayout(0, sums[0].type.layout))[None, :]
    if FUSION.weight_at is not None:
        weight = gl.load(work.weights + routes_of(work, tile, row)).to(gl.float32)
    halves = ()
    for half in gl.static_range(2):
        values = sums[half]
        if gemm.x_factor is not None:
            values *= gl.load(gemm.x_factor + source_rows(tile, gemm, work, row))
        if CODEC.row_factors:
            values *= as_factor(terms[half][0], CODEC)
        if FUSION.weight_at == "product":
            values *= weight
        if (gemm.high if half else gemm.low).bias is not None:
            values += terms[half][1].to(gl.float32)
        halves += (_rounded(values, FUSION),)
    if gemm.kept is not None:
        _store(halves, gemm.kept, (2 if FUSION.gated else 1) * gemm.outputs, True, ROW, tile, gemm, work)

    if FUSION.gated:
        halves = (activate(halves[0], halves[1], gl.constexpr(FUSION.activation), gemm.table, tile.expert),)
    results = ()
    for half in gl.static_range(len(halves)):
        values = halves[half]
        if not FUSION.gated and FUSION.activation is not None:
            values = activate_ungated(values, gl.constexpr(FUSION.activation))
        if FUSION.weight_at == "result":
            values *= weight
        results += (_rounded(values, FUSION),)
    _store(results, gemm.out, gemm.outputs, FUSION.scatter, ROW, tile, gemm, work)


@gluon.jit
def _rounded(values: gl.tensor, FUSION: gl.constexpr) -> gl.tensor:
    return values.to(gl.bfloat16).to(gl.float32) if FUSION.round_to_bf16 else values


@gluon.jit
def _store(
    halves: gl.tuple,
    out: gl.tensor,
    stride: gl.tensor,
    SCATTER: gl.constexpr,
    ROW: gl.constexpr,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
) -> None:
    """Of a gated GEMM, two halves are a row's gate and up."""
    WIDTH: gl.constexpr = halves[0].shape[0]
    ROWS: gl.constexpr = rows_layout(gl.num_warps())
    row = ROW + gl.arange(0, halves[0].shape[1], gl.SliceLayout(1, ROWS))[:, None]
    starts = out + (routes_of(work, tile, row) if SCATTER else tile.first_row + row).to(gl.int64) * stride
    column = tile.column + gl.arange(0, WIDTH, gl.SliceLayout(0, ROWS))[None, :]
    for half in gl.static_range(len(halves)):
        place = column + half * (gemm.outputs if gemm.fusion.gated else WIDTH)
        inside = (row < tile.rows) & ((column if gemm.fusion.gated else place) < gemm.outputs)
        gl.store(starts + place, gl.convert_layout(halves[half].to(out.dtype.element_ty).permute(1, 0), ROWS), inside)
