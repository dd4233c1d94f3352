"""The weight-gradient GEMM. A block sums a tile over all of its expert's routes, so the order is fixed.

With a few hundred routes an expert, storing a tile takes as long as multiplying it. So blocks persist: a producer
gathers the next tile's rows, and TMA stores the last one, while two warpgroups multiply.

A tile is two or three slabs of 64 rows. Of two, each warpgroup takes one. Of three, each takes half of the columns.

racecheck reports the role bytes of `warp_specialize`, which tiled/kernel.py explains.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ....device import Gpu
from ....schedule import Plan
from ...common.launch import launch
from ..inputs import is_aligned
from ..intrinsics import arrive_after_copies, async_load, reinterpret, sync_warps, tma_store
from .pipeline.accumulators import SHARE, accumulator_layout
from .pipeline.mailbox import allocate_barriers
from .pipeline.ring import await_empty, await_full, release_stage, swizzled

BLOCK_N = gl.constexpr(256)
_BLOCK_K = 32  # 64 routes in half as many stages are up to 8% slower
_STAGES = {2: 6, 3: 4}  # by a tile's slabs
_GROUP_WIDTH = {2: BLOCK_N.value, 3: BLOCK_N.value // 2}  # the columns that a warpgroup takes
_AHEAD = gl.constexpr(128)  # routes that are fetched together, ahead of their rows
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class GatheredRows(NamedTuple):
    rows: Any
    stride: Any
    routes_per_row: Any  # a constexpr: the producer has no time to divide


class WgradRing(NamedTuple):
    left: Any  # each stage's slabs
    right: Any
    full: Any
    empty: Any
    blocks: Any


@gluon.jit(do_not_specialize=["offsets", "routes", "experts", "rows"])
def hopper_wgrad_gemm(
    out: gl.base_value,
    left: GatheredRows,
    right: GatheredRows,
    offsets: gl.tensor,
    routes: gl.tensor,
    experts: gl.tensor,
    rows: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    SLABS: gl.constexpr,
    BLOCK_K: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype
    ring = WgradRing(
        gl.allocate_shared_memory(DTYPE, [STAGES * SLABS, BLOCK_K, SHARE], swizzled(DTYPE)),
        gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_K, BLOCK_N], swizzled(DTYPE)),
        allocate_barriers(STAGES, 128),
        allocate_barriers(STAGES, 2),
        gl.constexpr(1),
    )
    WIDTH: gl.constexpr = out.block_type.shape[2]
    results = gl.allocate_shared_memory(DTYPE, [SLABS * BLOCK_N // WIDTH, SHARE, WIDTH], swizzled(DTYPE))
    work = offsets, experts, rows, gl.cdiv(height, SLABS * SHARE), gl.cdiv(width, BLOCK_N), height, width
    gl.warp_specialize(
        [
            (_consume, (ring, work, results, out, SLABS, gl.constexpr(0))),
            (_consume, (ring, work, results, out, SLABS, gl.constexpr(1))),
            (_produce, (ring, work, routes, left, right, SLABS)),
        ],
        [4, 4],
        [200, 104] if SLABS == 2 else [224, 56],
    )


@gluon.jit
def _locate(work: gl.tuple, tile: gl.tensor, BLOCK_M: gl.constexpr) -> gl.tuple:
    """The expert, the tile's corner, and its first and last sorted rows. An empty expert takes one masked step.

    A last tile is moved back to fit, which spares the producer its masks. Where two overlap, both store the same bits.
    """
    offsets, _, rows, down, across, height, width = work
    expert = tile // (down * across)
    begin = gl.maximum(gl.load(offsets + expert), 0)
    end = gl.minimum(gl.load(offsets + expert + 1), rows)
    top, column = (
        gl.minimum(tile // across % down * BLOCK_M, height - BLOCK_M),
        gl.minimum(tile % across * BLOCK_N, width - BLOCK_N),
    )
    return expert, top, column, begin, end


@gluon.jit
def _produce(
    ring: WgradRing,
    work: gl.tuple,
    routes: gl.tensor,
    left: GatheredRows,
    right: GatheredRows,
    SLABS: gl.constexpr,
) -> None:
    BLOCK_K: gl.constexpr = ring.left.shape[1]
    step = 0
    for tile in range(gl.program_id(0), work[1] * work[3] * work[4], gl.num_programs(0)):
        _, top, first_column, begin, end = _locate(work, tile, SLABS * SHARE)
        ahead, stop = _fetch(routes, begin, end, BLOCK_K), gl.maximum(end, begin + 1)
        for first in range(begin, stop, _AHEAD):
            now, ahead = ahead, _fetch(routes, first + _AHEAD, end, BLOCK_K)
            for i in gl.static_range(len(now)):
                if first + i * BLOCK_K < stop:
                    stage = await_empty(ring, step)
                    for slab in gl.static_range(SLABS):
                        _gather(ring.left.index(stage * SLABS + slab), left, now[i], top + slab * SHARE)
                    _gather(ring.right.index(stage), right, now[i], first_column)
                    arrive_after_copies(ring.full.index(stage))
                    step += 1


@gluon.jit
def _fetch(routes: gl.tensor, first: gl.tensor, end: gl.tensor, BLOCK_K: gl.constexpr) -> gl.tuple:
    """Each step's routes; -1 from the end on."""
    found = ()
    for i in gl.static_range(_AHEAD // BLOCK_K):
        row = first + i * BLOCK_K + gl.arange(0, BLOCK_K, gl.SliceLayout(1, _COPY))
        found += (gl.load(routes + row, row < end, -1),)
    return found


@gluon.jit
def _gather(target: gl.shared_memory_descriptor, operand: GatheredRows, route: gl.tensor, first: gl.tensor) -> None:
    row = (route.to(gl.uint32) // operand.routes_per_row).to(gl.int64)[:, None]
    column = gl.arange(0, target.shape[1], gl.SliceLayout(0, _COPY))[None, :]
    async_load(target, operand.rows + first + row * operand.stride + column, (route >= 0)[:, None])


@gluon.jit
def _consume(
    ring: WgradRing,
    work: gl.tuple,
    results: gl.shared_memory_descriptor,
    out: gl.base_value,
    SLABS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = results.shape[0] // 2
    WIDTH: gl.constexpr = results.shape[2]
    SLAB: gl.constexpr = GROUP if SLABS == 2 else 0
    COLUMN: gl.constexpr = 0 if SLABS == 2 else GROUP * WIDTH
    step = 0
    for tile in range(gl.program_id(0), work[1] * work[3] * work[4], gl.num_programs(0)):
        expert, top, first_column, begin, end = _locate(work, tile, SLABS * SHARE)
        steps, totals = gl.maximum(gl.cdiv(end - begin, ring.left.shape[1]), 1), ()
        for _ in gl.static_range(PIECES):
            totals += (warpgroup_mma_init(gl.zeros([SHARE, WIDTH], gl.float32, accumulator_layout(WIDTH, 16))),)
        for k in range(steps):
            stage, issued = await_full(ring, step + k), ()
            rights = ring.right.index(stage).slice(COLUMN, WIDTH, 1)
            for i in gl.static_range(PIECES):
                lefts = ring.left.index(stage * SLABS + SLAB + i).permute((1, 0))
                issued += (warpgroup_mma(lefts, rights, totals[i], is_async=True),)
                if i == 0:
                    warpgroup_mma_wait(1, deps=issued)
                    release_stage(ring, step + k - 1, k > 0)
            totals = issued
        done = warpgroup_mma_wait(0, deps=totals)
        step += steps
        release_stage(ring, step - 1, True)

        tma.store_wait(0)  # only the threads that issued the last store wait for it
        sync_warps()
        for i in gl.static_range(PIECES):
            results.index(GROUP * PIECES + i).store((done if PIECES == 1 else done[i]).to(out.dtype))
        fence_async_shared()
        sync_warps()
        for i in gl.static_range(PIECES):
            box = reinterpret(results.index(GROUP * PIECES + i), out.dtype, out.block_type.shape, out.layout)
            tma_store(out, [expert, top + (SLAB + i) * SHARE, first_column + COLUMN], box)
    tma.store_wait(0)


def takes(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> bool:
    _, height, width = out.shape
    fits = height >= 2 * SHARE.value and width >= BLOCK_N.value and height % 16 == width % 16 == 0
    return fits and all(each.itemsize == 2 and is_aligned(each) for each in (left, right, out))


def _slabs(height: int) -> int:
    """Three load a fifth less for each product, which saves power. A last tile's overlap soon outweighs that."""
    two, three = (-(-height // (slabs * SHARE.value)) * slabs for slabs in (2, 3))
    return 3 if height >= 3 * SHARE.value and three <= 1.04 * two else 2


def wgrad(left: torch.Tensor, right: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu) -> None:
    routes, layout, slabs = plan.routes.shape[0], gl.NVMMASharedLayout(128, 16, rank=3), _slabs(out.shape[1])
    launch(
        hopper_wgrad_gemm,
        gpu.multiprocessors,
        TensorDescriptor.from_tensor(out, [1, SHARE.value, _GROUP_WIDTH[slabs]], layout),
        *(GatheredRows(each, each.stride(0), gl.constexpr(routes // each.shape[0])) for each in (left, right)),
        *(plan.offsets, plan.routes, out.shape[0], routes, *out.shape[1:], slabs, _BLOCK_K, _STAGES[slabs]),
        num_warps=4,
        maxnreg=168,
    )
