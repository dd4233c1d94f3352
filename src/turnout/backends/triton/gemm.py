"""The grouped GEMM behind both projections and `grouped_mm`, with the gather, activation and rescaling fused in."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...activations import Activation
from ...device import Gpu
from ...schedule import most_tiles
from ...weights import Rows
from ..common.activations import activate, activate_ungated
from ..common.launch import launch
from ..common.padding import whole_warps
from ..common.pdl import chained, pass_on
from ..common.quantize import BLOCK, scale_into
from .formats import FORMATS
from .formats.matrix import WeightLayout, global_scales, has_row_scales, matrix_of, readable, with_scales_last
from .mainloop import multiply, wrapped
from .tiles import Tile

_BAND = tl.constexpr(8)  # token tiles that take turns at the same weights, while those are in L2


class Operand(NamedTuple):
    """Rows of activations, times a scale for each `block` columns if there is one. A block of 0 is a whole row."""

    data: torch.Tensor
    scale: torch.Tensor | None = None
    block: int = BLOCK
    routes_per_row: int = 0  # K for a row per token, 1 for a row per route, 0 for sorted rows


class Schedule(NamedTuple):
    """Which sorted rows are whose: a plan's offsets and routes, or each expert's end and no routes."""

    bounds: torch.Tensor
    routes: torch.Tensor | None
    route_weights: torch.Tensor | None = None  # [T, K]
    weigh_input: bool = False  # the weights multiply x, rather than the finished result


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for, apart from its tile and the types of its arguments."""

    layout: WeightLayout
    x_block: int
    gather: bool
    scatter: bool
    matrices: int
    interleaved: bool
    activation: Activation | None
    weigh_input: bool
    round_to_bf16: bool
    expert_slots: int


@triton.jit(
    do_not_specialize=[
        *("x_scale", "x_scale_row_stride", "x_scale_stride", "routes_per_row", "bounds", "routes", "experts", "rows"),
        *("route_weights", "top_k", "token_stride", "slot_stride", "table"),
    ]
)
def grouped_gemm(
    x: tl.tensor,
    x_strides: tl.tuple,
    x_scale: tl.tensor | None,
    x_scale_row_stride: tl.tensor,
    x_scale_stride: tl.tensor,
    routes_per_row: tl.tensor,
    matrices: tl.tuple,
    inputs: tl.tensor,
    bounds: tl.tensor,
    routes: tl.tensor | None,
    experts: tl.tensor,
    rows: tl.tensor,
    route_weights: tl.tensor | None,
    top_k: tl.tensor,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor | None,
    outputs: tl.tensor,
    table: tl.tensor | None,
    kept: tl.tensor | None,
    INPUT_ORDER: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    LOAD: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`matrices` is (gate, up) or a single one. What may vary with T stands alone, as tuples are specialised."""
    PAIRED: tl.constexpr = 2 if FORM.interleaved else 1
    WIDTH: tl.constexpr = TILE.block_n // (FORM.matrices * PAIRED)
    pass_on(PDL)

    ends = bounds if routes is None else bounds + 1
    strips = tl.cdiv(outputs, WIDTH)
    expert, first_tile = find_expert(ends, experts, rows, tl.program_id(0) // strips, FORM.expert_slots, TILE.block_m)
    if expert >= experts:
        return
    begin, end = span(ends, expert, experts, rows)
    tile, strip = split_place(tl.program_id(0) - first_tile * strips, tl.cdiv(end - begin, TILE.block_m), strips)
    row = begin + tile * TILE.block_m + tl.arange(0, TILE.block_m)
    live = row < end
    loaded = live
    if TILE.tokens_first and TILE.is_wide:  # the last row repeats, as masks would take registers
        row, loaded = tl.minimum(row, end - 1), tl.full(row.shape, True, tl.int1)
    route = row if routes is None else tl.load(routes + row, loaded, 0)
    source = (route // routes_per_row if FORM.gather else row).to(tl.int64)
    if x_scale is not None:
        x_scale += source * x_scale_row_stride

    expert = expert.to(tl.int64)
    output = wrapped(strip * (WIDTH * PAIRED), WIDTH * PAIRED, outputs * PAIRED)
    x += source * x_strides[0]
    sums = multiply(
        x,
        x_strides[1],
        x_scale,
        x_scale_stride,
        loaded,
        matrices,
        expert,
        strip * (WIDTH * PAIRED),
        outputs * PAIRED,
        inputs,
        INPUT_ORDER,
        ACCUMULATE,
        LOAD,
        FORM,
        TILE,
    )

    weight = None
    if route_weights is not None:
        at = (route // top_k).to(tl.int64) * token_stride + (route % top_k).to(tl.int64) * slot_stride
        weight = tl.load(route_weights + at, live, 0.0).to(tl.float32)[None, :]
    linear = _project(sums, matrices, expert, output, weight, FORM)
    column = strip * WIDTH + tl.arange(0, WIDTH)[:, None]
    if kept is not None:
        for i in tl.static_range(len(linear)):
            start = (route.to(tl.int64) * len(linear) + i) * outputs
            tl.store(kept + start[None, :] + column, linear[i], live[None, :] & (column < outputs))
    result = _activate(linear, expert, weight, table, FORM)

    target = (route if FORM.scatter else row).to(tl.int64)
    if out_scale is not None:
        result = tl.where(column < outputs, result, 0.0)
        scale = scale_into(tl.max(tl.abs(result), 0), out.dtype.element_ty)
        tl.store(out_scale + target * strips + strip, scale, live)
        result *= (1.0 / scale)[None, :]
    tl.store(out + target[None, :] * outputs + column, result, live[None, :] & (column < outputs))


@triton.jit
def span(ends: tl.tensor, expert: tl.tensor, experts: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An expert's sorted rows. A caller's `ends` cannot be checked on the host, so they are kept in bounds here."""
    begin = tl.maximum(tl.load(ends + expert - 1, (expert > 0) & (expert < experts), 0), 0)
    end = tl.minimum(tl.load(ends + expert, expert < experts, 0), rows)
    return begin, tl.maximum(begin, end)


@triton.jit
def find_expert(
    ends: tl.tensor, experts: tl.tensor, rows: tl.tensor, tile: tl.tensor, SLOTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whose a token tile is, and that expert's first tile. Past the last tile, the expert is out of range."""
    begin, end = span(ends, tl.arange(0, SLOTS), experts, rows)
    tiles = tl.cdiv(end - begin, TOKENS)
    before = tl.cumsum(tiles) <= tile
    return tl.sum(before.to(tl.int32)), tl.sum(tl.where(before, tiles, 0))


@triton.jit
def split_place(place: tl.tensor, tiles: tl.tensor, strips: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The token tile and the strip of outputs that come at `place` among an expert's programs."""
    first = place // (_BAND * strips) * _BAND
    height = tl.minimum(tiles - first, _BAND)
    place -= first * strips
    return first + place % height, place // height


@triton.jit
def _project(
    sums: tl.tuple,
    matrices: tl.tuple,
    expert: tl.tensor,
    output: tl.tensor,
    weight: tl.tensor | None,
    FORM: tl.constexpr,
) -> tl.tuple:
    """The gate, if there is one, and up: the sums with their global scales and biases."""
    linear: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        value = sums[i]
        if matrices[i].global_scale is not None:
            value *= global_scales(matrices[i], expert, output)
        if weight is not None and FORM.weigh_input:
            value *= weight
        if matrices[i].bias is not None:
            row = (matrices[i].first + output).to(tl.int64)
            at = expert * matrices[i].bias_strides[0] + row * matrices[i].bias_strides[1]
            value += tl.load(matrices[i].bias + at).to(tl.float32)[:, None]
        linear += (_round(value, FORM),)
    if FORM.interleaved:
        linear = tl.split(value.reshape(value.shape[0] // 2, 2, value.shape[1]).permute(0, 2, 1))
    return linear


@triton.jit
def _activate(
    linear: tl.tuple, expert: tl.tensor, weight: tl.tensor | None, table: tl.tensor | None, FORM: tl.constexpr
) -> tl.tensor:
    ACTIVATION: tl.constexpr = FORM.activation
    if ACTIVATION is None:
        result = linear[0]
    elif len(linear) == 1:
        result = activate_ungated(linear[0], ACTIVATION)
    else:
        result = activate(linear[0], linear[1], ACTIVATION, table, expert)
    if weight is not None and not FORM.weigh_input:
        result *= weight
    return _round(result, FORM)


@triton.jit
def _round(value: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return value.to(tl.bfloat16).to(tl.float32) if FORM.round_to_bf16 else value


def gemm(
    x: Operand,
    weights: tuple[Rows, ...],
    schedule: Schedule,
    out: Operand,
    tile: Tile,
    gpu: Gpu | None,
    native_fp8: bool,
    *,
    activation: Activation | None = None,
    table: torch.Tensor | None = None,
    kept: torch.Tensor | None = None,
    round_to_bf16: bool = False,
) -> None:
    """Writes `out`, which is contiguous, for each row that has an expert. `weights` is (gate, up) or a single one."""
    weight = weights[0].weight
    loops = FORMATS[weight.format]
    experts, _, inputs = weight.shape
    rows, outputs = out.data.shape
    interleaved = weights[0].step == 2  # read as one matrix, so that input-major storage keeps its wide loads
    matrices = tuple([matrix_of(each, native_fp8) for each in weights[: 1 if interleaved else 2]])
    if has_row_scales(weight):
        matrices = tuple(map(with_scales_last, matrices))
    form = Form(
        loops.layout_of(weight),
        x.block,
        x.routes_per_row > 0,
        out.routes_per_row > 0,
        len(matrices),
        interleaved,
        activation,
        schedule.weigh_input,
        round_to_bf16,
        whole_warps(experts),
    )
    route_weights = schedule.route_weights
    pdl = chained(gpu)
    launch(
        grouped_gemm,
        most_tiles(rows, experts, tile.block_m) * -(-outputs * len(weights) // tile.block_n),
        *(readable(x.data, native_fp8), x.data.stride()),
        *(x.scale, *((0, 0) if x.scale is None else x.scale.stride()), x.routes_per_row),
        *(matrices, inputs, schedule.bounds, schedule.routes, experts, rows),
        *(route_weights, *((0, 0, 0) if route_weights is None else (route_weights.shape[1], *route_weights.stride()))),
        *(out.data, out.scale, outputs, table, kept),
        *(loops.input_order, loops.accumulate, loops.load, form, tile, pdl),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=tile.maxnreg,
        launch_pdl=pdl,
    )
