"""The epilogue of the down projection's input gradient, which takes that gradient on through the activation.

It does what `activate_routes` does in a pass of its own. A route weight's gradient is a sum over a whole row, so each
warpgroup stores its share of that, and a small kernel adds the shares in order.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....schedule import Plan
from ....common.activations import value_and_slopes
from ....common.launch import launch
from ....common.ordering import keep_order
from ...tiled.queue import routes_of
from ...tiled.records import CHUNK, Gemm, Worklist, WorkTile
from ..pipeline.accumulators import SHARE
from ..pipeline.records import HALF_N
from ..pipeline.ring import swizzled
from .epilogue import row_layout, side_by_side

_ROUTES = 256
_BAND = gl.constexpr(8)  # rows, of which a thread has 16 bytes
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def finish_backward(
    lows: gl.tuple, highs: gl.tuple, tile: WorkTile, gemm: Gemm, work: Worklist, GROUP: gl.constexpr
) -> None:
    """A loop over the chunks keeps the code short. It carries words, as each 16-bit value would take a register.

    A chunk is finished in bands of rows. Each band then loads for the next chunk, so memory works while the others do.
    """
    BANDS: gl.constexpr = CHUNK // _BAND
    row = gl.arange(0, _BAND, gl.SliceLayout(1, _WORDS))
    word = gl.arange(0, SHARE, gl.SliceLayout(0, _WORDS))[None, :]
    column = (tile.column + GROUP * SHARE) // 2 + word // (SHARE // 2) * (HALF_N // 2) + word % (SHARE // 2)
    column = gl.max_contiguous(gl.multiple_of(column, [1, 4]), [1, 4])
    inside = column < gemm.outputs // 16 * 8
    shares = gemm.backward.shares + (tile.column // HALF_N + GROUP).to(gl.int64) * work.rows
    routes, loaded, upstreams = (), (), ()
    for i in gl.static_range(2 * BANDS):
        routes += (routes_of(work, tile, i * _BAND + row),)
    for j in gl.static_range(len(lows)):
        upstreams += _as_bands(lows[j], highs[j], gemm.out.dtype.element_ty)
        if j == 0:  # which has freed registers
            for i in gl.static_range(BANDS):
                loaded += (_load(gemm, work, routes[i], column, inside),)
    for first in range(0, tile.rows, CHUNK):
        for i in gl.static_range(BANDS):
            rows_left = tile.rows - first - i * _BAND
            share = _finish_band(upstreams[0], loaded[0], gemm, routes[0], column, inside & (row < rows_left)[:, None])
            gl.store(shares + routes[0], share, row < rows_left)
            loaded += (_load(gemm, work, routes[BANDS], column, inside & (rows_left > CHUNK)),)
            routes += (routes_of(work, tile, first + 2 * CHUNK + i * _BAND + row),)
            upstreams, loaded, routes = upstreams[1:] + upstreams[-1:], loaded[1:], routes[1:]
            keep_order()  # or ptxas leaves every store and load to the end of the turn


@gluon.jit
def _as_bands(low: gl.tensor, high: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    both, bands = side_by_side(low.to(DTYPE), high.to(DTYPE)), ()
    staged = gl.allocate_shared_memory(DTYPE, both.shape, swizzled(DTYPE), both)
    for first in gl.static_range(0, CHUNK, _BAND):
        even, odd = staged.slice(first, _BAND).load(row_layout(2 * SHARE)).reshape(_BAND, SHARE, 2).split()
        words = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], gl.int32, True, 1)
        bands += (gl.convert_layout(words, _WORDS, assert_trivial=True),)
    return bands


@gluon.jit
def _load(gemm: Gemm, work: Worklist, route: gl.tensor, column: gl.tensor, inside: gl.tensor) -> gl.tuple:
    """Words of `up`, then of the gate if there is one, and last the route weights if there are any."""
    loaded = (gl.load(_words(gemm.backward.up, gemm.backward.stride, route, column), inside, 0),)
    if gemm.backward.gate is not None:
        loaded += (gl.load(_words(gemm.backward.gate, gemm.backward.stride, route, column), inside, 0),)
    if gemm.fusion.weight_at is not None:
        loaded += (gl.load(work.weights + route),)
    return loaded


@gluon.jit
def _finish_band(
    upstream: gl.tensor, loaded: gl.tuple, gemm: Gemm, route: gl.tensor, column: gl.tensor, inside: gl.tensor
) -> gl.tensor:
    """Stores the activation and its two gradients, and gives the share of the route weights' gradient."""
    DTYPE: gl.constexpr = gemm.out.dtype.element_ty
    ACTIVATION: gl.constexpr = gl.constexpr(gemm.fusion.back_through)
    weight = 1.0 if gemm.fusion.weight_at is None else loaded[len(loaded) - 1].to(gl.float32)[:, None]
    products, values, of_gates, of_ups = 0.0, (), (), ()
    for i in gl.static_range(2):
        gate = None if gemm.backward.gate is None else _unpack(loaded[1], i, DTYPE)
        value, by_gate, by_up = value_and_slopes(gate, _unpack(loaded[0], i, DTYPE), ACTIVATION)
        gradient = _unpack(upstream, i, DTYPE)
        products += gradient * value
        values += (value * weight,)
        of_gates += (gradient * weight * by_gate,)
        of_ups += (gradient * weight * by_up,)
    gl.store(_words(gemm.out, gemm.outputs, route, column), _pack(*values, DTYPE), inside)
    if gemm.backward.gate is not None:
        gl.store(_words(gemm.backward.of_gate, gemm.backward.of_stride, route, column), _pack(*of_gates, DTYPE), inside)
    gl.store(_words(gemm.backward.of_up, gemm.backward.of_stride, route, column), _pack(*of_ups, DTYPE), inside)
    return gl.sum(products, 1)


@gluon.jit
def _words(rows: gl.tensor, stride: gl.tensor, route: gl.tensor, column: gl.tensor) -> gl.tensor:
    return rows.to(gl.pointer_type(gl.int32)) + route.to(gl.int64)[:, None] * (stride // 16 * 8) + column


@gluon.jit
def _pack(even: gl.tensor, odd: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    ROUND: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def _unpack(words: gl.tensor, HALF: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    if DTYPE.is_fp16():
        values = (words >> 16 * HALF).to(gl.int16).to(DTYPE, bitcast=True).to(gl.float32)
    else:
        values = (words & -0x10000 if HALF else words << 16).to(gl.float32, bitcast=True)
    return values


def count_shares(outputs: int) -> int:
    """The second warpgroup has no share of a last tile that ends within the first one's outputs."""
    return sum(-(-(outputs - first) // (2 * HALF_N.value)) for first in (0, SHARE.value))


@triton.jit(do_not_specialize=["sorted_rows", "routes", "count"])
def add_row_shares(
    shares: tl.tensor, sorted_rows: tl.tensor, out: tl.tensor, routes: tl.tensor, count: tl.tensor, ROUTES: tl.constexpr
) -> None:
    route = tl.program_id(0) * ROUTES + tl.arange(0, ROUTES)
    live, total = tl.load(sorted_rows + route, route < routes, -1) >= 0, tl.zeros([ROUTES], tl.float32)
    for _ in range(count):
        total += tl.load(shares + route, live, 0.0)
        shares += routes
    tl.store(out + route, total, route < routes)


def add_up_shares(shares: torch.Tensor, plan: Plan, out: torch.Tensor) -> None:
    count, routes = shares.shape
    launch(add_row_shares, -(-routes // _ROUTES), shares, plan.rows, out, routes, count, _ROUTES)
