"""From a piece of the product to memory: route weight, bias, activation, and for FP8 a new scale."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....common.activations import activate, activate_ungated
from ....common.quantize import scale_for
from ...intrinsics import run
from ...operands import Matrix
from ..pipeline.accumulators import SHARE
from ..pipeline.records import HALF, Mailbox, Phase, Routes, Tile
from ..pipeline.ring import swizzled


@gluon.jit
def finish(
    low: gl.tensor,
    high: gl.tensor,
    mail: Mailbox,
    turn: gl.tensor,
    tile: Tile,
    phase: Phase,
    work: Routes,
    peaks: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    START: gl.constexpr,
) -> None:
    """`low` and `high` are [rows, outputs]. The warpgroups share out a half's outputs, or else the tile's rows."""
    RECIPE: gl.constexpr = phase.recipe
    ROW: gl.constexpr = GROUP * SHARE if low.shape[1] == HALF else START
    COLUMN: gl.constexpr = 0 if low.shape[1] == HALF else GROUP * SHARE
    weight = None
    if RECIPE.weight_at is not None:
        row = ROW + gl.arange(0, low.shape[0], gl.SliceLayout(1, low.type.layout))
        weight = gl.load(work.weights + routes_of(work, tile, row)).to(gl.float32)[:, None]
    low = _project(low, weight, mail, 2 * (turn & 1), COLUMN, phase.low, RECIPE)
    if RECIPE.gated:
        high = _project(high, weight, mail, 2 * (turn & 1) + 1, COLUMN, phase.high, RECIPE)
        result = activate(low, high, gl.constexpr(RECIPE.activation), RECIPE.exact)
        _store(result, weight, ROW, COLUMN, tile, phase, work, peaks, GROUP)
    else:
        _store(_activate_alone(low, RECIPE), weight, ROW, COLUMN, tile, phase, work, peaks, GROUP)
        high = _project(high, weight, mail, 2 * (turn & 1) + 1, COLUMN, phase.high, RECIPE)
        _store(_activate_alone(high, RECIPE), weight, ROW, HALF + COLUMN, tile, phase, work, peaks, GROUP)


@gluon.jit
def finish_transposed(
    low: gl.tensor,
    high: gl.tensor,
    tile: Tile,
    phase: Phase,
    work: Routes,
    GROUP: gl.constexpr,
    START: gl.constexpr,
    TOGETHER: gl.constexpr,
) -> None:
    both = gl.join(low, high).reshape(low.shape[0], SHARE // TOGETHER, TOGETHER, 2).permute(0, 1, 3, 2)
    _store(both.reshape(low.shape[0], HALF), None, START, GROUP * HALF, tile, phase, work, None, GROUP)


@gluon.jit
def routes_of(work: Routes, tile: Tile, row: gl.tensor) -> gl.tensor:
    row = tile.first_row + gl.minimum(row, tile.rows - 1)
    if work.routes is not None:
        row = gl.load(work.routes + row)
    return row


@gluon.jit
def with_factor(sums: gl.tensor, mail: Mailbox, slot: gl.tensor, COLUMN: gl.constexpr) -> gl.tensor:
    """What MXFP4's scales could not hold."""
    return sums * mail.factor.index(slot).slice(COLUMN, SHARE).load(gl.SliceLayout(0, sums.type.layout))[None, :]


@gluon.jit
def _project(
    sums: gl.tensor,
    weight: gl.tensor,
    mail: Mailbox,
    slot: gl.tensor,
    COLUMN: gl.constexpr,
    half: Matrix,
    RECIPE: gl.constexpr,
) -> gl.tensor:
    ACROSS: gl.constexpr = gl.SliceLayout(0, sums.type.layout)
    if half.data.dtype.element_ty == gl.int32 and len(RECIPE.ranks) == 0:
        sums = with_factor(sums, mail, slot, COLUMN)
    if RECIPE.weight_at == "product":
        sums *= weight
    if half.bias is not None:
        sums += mail.bias.index(slot).slice(COLUMN, sums.shape[1]).load(ACROSS)[None, :]
    if RECIPE.round_to_bf16:
        sums = sums.to(gl.bfloat16).to(gl.float32)
    return sums


@gluon.jit
def _activate_alone(values: gl.tensor, RECIPE: gl.constexpr) -> gl.tensor:
    if RECIPE.activation is not None:
        values = activate_ungated(values, gl.constexpr(RECIPE.activation), RECIPE.exact)
    return values


@gluon.constexpr_function
def _row_layout(columns: int) -> gl.BlockedLayout:
    """Eight neighbours for each thread, and a row within one warp."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _along_rows(values: gl.tensor, RECIPE: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = _row_layout(values.shape[1])
    if (values.shape[1] == HALF and not RECIPE.transposed) or values.type.layout == ROWS:
        turned = gl.convert_layout(values, ROWS)
    else:  # to transpose, `convert_layout` takes two barriers for every 16 rows
        turned = gl.allocate_shared_memory(values.dtype, values.shape, swizzled(values.dtype), values).load(ROWS)
    return turned


@gluon.jit
def _store(
    values: gl.tensor,
    weight: gl.tensor,
    ROW: gl.constexpr,
    COLUMN: gl.constexpr,
    tile: Tile,
    phase: Phase,
    work: Routes,
    peaks: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
) -> None:
    RECIPE: gl.constexpr = phase.recipe
    DTYPE: gl.constexpr = phase.out.dtype.element_ty
    ROWS: gl.constexpr = _row_layout(values.shape[1])
    if RECIPE.weight_at == "result":
        values *= weight
    if RECIPE.round_to_bf16:
        values = values.to(gl.bfloat16).to(gl.float32)
    if phase.out_scale is not None:
        values = _rescale(values, ROW, tile.column + COLUMN // HALF * HALF, tile, phase, peaks, GROUP)

    row = ROW + gl.arange(0, values.shape[0], gl.SliceLayout(1, ROWS))
    column = tile.column + COLUMN + gl.arange(0, values.shape[1], gl.SliceLayout(0, ROWS))
    inside = (row < tile.rows)[:, None] & (column < phase.outputs)[None, :]
    stride = RECIPE.terms_out * phase.outputs
    if RECIPE.scatter:
        target = phase.out + (routes_of(work, tile, row).to(gl.int64) * stride)[:, None] + column[None, :]
    else:
        target = phase.out + tile.first_row.to(gl.int64) * stride + ((row * stride)[:, None] + column[None, :])
    for term in gl.static_range(gl.constexpr(RECIPE.terms_out)):
        rounded = values.to(DTYPE)
        gl.store(target + term * phase.outputs, _along_rows(rounded, RECIPE), inside)
        values -= rounded.to(gl.float32)


@gluon.jit
def _rescale(
    values: gl.tensor,
    ROW: gl.constexpr,
    column: gl.tensor,
    tile: Tile,
    phase: Phase,
    peaks: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Stores each row's scale for the 128 outputs from `column` on, and divides by it."""
    if values.shape[1] == HALF:
        peak = gl.max(gl.abs(values), 1)
    else:  # the other warpgroup holds the rest of the block
        values = _along_rows(values, phase.recipe)
        peak = gl.max(gl.abs(values), 1)
        peaks.index(GROUP).slice(0, peak.shape[0]).store(peak)
        run("bar.sync 15, 256;")
        peak = gl.maximum(peak, peaks.index(1 - GROUP).slice(0, peak.shape[0]).load(peak.type.layout))
        run("bar.sync 15, 256;")
    scale = scale_for(peak)
    if values.shape[1] == HALF or GROUP == 0:
        row, blocks = ROW + gl.arange(0, peak.shape[0], peak.type.layout), gl.cdiv(phase.outputs, HALF)
        target = phase.out_scale + ((tile.first_row + row) * blocks + column // HALF)
        gl.store(target, scale, (row < tile.rows) & (column < phase.outputs))
    return values * (1.0 / scale)[:, None]
