"""From a piece of the product to memory: route weight, bias, activation, and for FP8 a new scale."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....common.activations import activate, activate_ungated
from ....common.quantize import scale_for
from ...intrinsics import fresh_zero, run
from ...operands import FlatMatrix
from ...tiled.queue import routes_of
from ...tiled.records import Gemm, Worklist, WorkTile, is_shared
from ..pipeline.accumulators import SHARE
from ..pipeline.records import HALF_N, Mailbox
from ..pipeline.ring import swizzled


@gluon.jit
def finish(
    low: gl.tensor,
    high: gl.tensor,
    mail: Mailbox,
    turn: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    row_max: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    START: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """`low` and `high` are [rows, outputs]. The warpgroups share out a half's outputs, or else the tile's rows."""
    FUSION: gl.constexpr = gemm.fusion
    ROW: gl.constexpr = GROUP * SHARE if low.shape[1] == HALF_N else START
    COLUMN: gl.constexpr = 0 if low.shape[1] == HALF_N else GROUP * SHARE
    if gemm.x_factor is not None:
        factor = mail.token_factor.index(turn & 1).slice(ROW, low.shape[0]).load(gl.SliceLayout(1, low.type.layout))
        low, high = low * factor[:, None], high * factor[:, None]
    weight = None
    if FUSION.weight_at is not None:
        row = ROW + gl.arange(0, low.shape[0], gl.SliceLayout(1, low.type.layout))
        if FUSION.with_shared:  # whose rows weigh 1 here
            weight = gl.load(work.weights + routes_of(work, tile, row), ~is_shared(tile, work), 1.0)
        else:
            weight = gl.load(work.weights + routes_of(work, tile, row))
        weight = weight.to(gl.float32)[:, None]
    low = _project(low, weight, mail, 2 * (turn & 1), COLUMN, gemm.low, FUSION, TILING.codec.row_factors)
    high = _project(high, weight, mail, 2 * (turn & 1) + 1, COLUMN, gemm.high, FUSION, TILING.codec.row_factors)
    if gemm.kept is not None:
        stride = (2 if FUSION.gated else 1) * gemm.outputs
        _store((low, high), gemm.kept, stride, True, ROW, COLUMN, tile, gemm, work, TILING.staging)
    if FUSION.gated:
        halves = (activate(low, high, gl.constexpr(FUSION.activation), gemm.table, tile.expert),)
    else:
        halves = _activate_alone(low, FUSION), _activate_alone(high, FUSION)

    results = ()
    for i in gl.static_range(len(halves)):
        values = halves[i] * weight if FUSION.weight_at == "result" else halves[i]
        if FUSION.round_to_bf16:
            values = values.to(gl.bfloat16).to(gl.float32)
        if gemm.out_scale is not None:
            values = _rescale(values, ROW, tile.column + i * HALF_N, tile, gemm, row_max, GROUP)
        results += (values,)
    STAGING: gl.constexpr = TILING.staging if gemm.out_scale is None else 0
    for term in gl.static_range(gl.constexpr(FUSION.terms_out)):
        out, stride = gemm.out + term * gemm.outputs, FUSION.terms_out * gemm.outputs
        _store(results, out, stride, FUSION.scatter, ROW, COLUMN, tile, gemm, work, STAGING)
        results = [each - each.to(out.dtype.element_ty).to(gl.float32) for each in results]


@gluon.jit
def finish_transposed(
    low: gl.tensor,
    high: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    GROUP: gl.constexpr,
    START: gl.constexpr,
    TOGETHER: gl.constexpr,
) -> None:
    both = gl.join(low, high).reshape(low.shape[0], SHARE // TOGETHER, TOGETHER, 2).permute(0, 1, 3, 2)
    halves = (both.reshape(low.shape[0], HALF_N),)
    _store(halves, gemm.out, gemm.outputs, gemm.fusion.scatter, START, GROUP * HALF_N, tile, gemm, work, 0)


@gluon.jit
def with_factor(sums: gl.tensor, mail: Mailbox, slot: gl.tensor, COLUMN: gl.constexpr) -> gl.tensor:
    return (
        sums * mail.factor.index(slot).slice(COLUMN, sums.shape[1]).load(gl.SliceLayout(0, sums.type.layout))[None, :]
    )


@gluon.jit
def _project(
    sums: gl.tensor,
    weight: gl.tensor,
    mail: Mailbox,
    slot: gl.tensor,
    COLUMN: gl.constexpr,
    half: FlatMatrix,
    FUSION: gl.constexpr,
    FACTORS: gl.constexpr,
) -> gl.tensor:
    ACROSS: gl.constexpr = gl.SliceLayout(0, sums.type.layout)
    if FACTORS and len(FUSION.ranks) == 0:
        sums = with_factor(sums, mail, slot, COLUMN)
    if FUSION.weight_at == "product":
        sums *= weight
    if half.bias is not None:
        sums += mail.bias.index(slot).slice(COLUMN, sums.shape[1]).load(ACROSS)[None, :]
    if FUSION.round_to_bf16:
        sums = sums.to(gl.bfloat16).to(gl.float32)
    return sums


@gluon.jit
def _activate_alone(values: gl.tensor, FUSION: gl.constexpr) -> gl.tensor:
    if FUSION.activation is not None:
        values = activate_ungated(values, gl.constexpr(FUSION.activation))
    return values


@gluon.constexpr_function
def row_layout(columns: int) -> gl.BlockedLayout:
    """Eight neighbours for each thread, and a row within one warp."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _along_rows(values: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = row_layout(values.shape[1])
    if values.shape[0] == SHARE or values.type.layout == ROWS:
        turned = gl.convert_layout(values, ROWS)
    else:  # to transpose, `convert_layout` takes two barriers for every 16 rows
        turned = gl.allocate_shared_memory(values.dtype, values.shape, swizzled(values.dtype), values).load(ROWS)
    return turned


@gluon.jit
def side_by_side(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return gl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], 2 * low.shape[1])


@gluon.jit
def _store(
    halves: gl.tuple,
    out: gl.tensor,
    stride: gl.tensor,
    SCATTER: gl.constexpr,
    ROW: gl.constexpr,
    COLUMN: gl.constexpr,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    STAGING: gl.constexpr,
) -> None:
    """Two halves take one trip through shared memory if they fit. Of a gated GEMM, they are a row's gate and up."""
    WIDTH: gl.constexpr = halves[0].shape[1]
    halves = [each.to(out.dtype.element_ty) for each in halves]
    if len(halves) == 2 and halves[0].numel * halves[0].dtype.primitive_bitwidth <= 4 * STAGING:
        halves = (side_by_side(halves[0], halves[1]),)
    ROWS: gl.constexpr = row_layout(halves[0].shape[1])
    row = gl.arange(0, halves[0].shape[0], gl.SliceLayout(1, ROWS))  # with ROW in it, each would keep a register
    # The FP8 loop has no registers for the rows' offsets. With two terms, this would move a spill into it.
    if gemm.x_scale is not None and gemm.fusion.terms_in == 1:
        stride += 16 * fresh_zero()
    if SCATTER:
        starts = out + (routes_of(work, tile, ROW + row).to(gl.int64) * stride)[:, None]
    else:
        starts = out + (tile.first_row + ROW).to(gl.int64) * stride + (row * stride)[:, None]
    index = gl.arange(0, halves[0].shape[1], gl.SliceLayout(0, ROWS))[None, :]
    for i in gl.static_range(len(halves)):
        half, column = i + index // WIDTH, tile.column + COLUMN + index % WIDTH
        place = column + half * (gemm.outputs if gemm.fusion.gated else HALF_N)
        inside = (row < tile.rows - ROW)[:, None] & ((column if gemm.fusion.gated else place) < gemm.outputs)
        gl.store(starts + place, _along_rows(halves[i]), inside)


@gluon.jit
def _rescale(
    values: gl.tensor,
    ROW: gl.constexpr,
    column: gl.tensor,
    tile: WorkTile,
    gemm: Gemm,
    row_max: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Stores each row's scale for the 128 outputs from `column` on, and divides by it."""
    if values.shape[1] == HALF_N:
        peak = gl.max(gl.abs(values), 1)
    else:  # the other warpgroup holds the rest of the block
        values = _along_rows(values)
        peak = gl.max(gl.abs(values), 1)
        row_max.index(GROUP).slice(0, peak.shape[0]).store(peak)
        run("bar.sync 15, 256;")
        peak = gl.maximum(peak, row_max.index(1 - GROUP).slice(0, peak.shape[0]).load(peak.type.layout))
        run("bar.sync 15, 256;")
    scale = scale_for(peak)
    if values.shape[1] == HALF_N or GROUP == 0:
        row, blocks = ROW + gl.arange(0, peak.shape[0], peak.type.layout), gl.cdiv(gemm.outputs, HALF_N)
        target = gemm.out_scale + ((tile.first_row + row) * blocks + column // HALF_N)
        gl.store(target, scale, (row < tile.rows) & (column < gemm.outputs))
    return values * (1.0 / scale)[:, None]
