"""One persistent kernel for a layer's two GEMMs, or for a single grouped one.

Each block has five roles: a scheduler, a producer of weights, a producer of tokens, and two consumers.

racecheck reports the bytes in which `warp_specialize` tells each warp its role, and `row_max` in the epilogue. A
barrier of all the threads concerned lies between each store and its loads; mailbox.py says why the tool reports them.
"""

from dataclasses import replace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device import Gpu
from .....weights import Rows
from ....common.launch import launch
from ....common.pdl import await_previous, chained, pass_on, release_fenced
from ...formats import DECODERS, codec_of
from ...inputs import is_input_major
from ...intrinsics import prefetch
from ...operands import FlatMatrix
from ...tiled import Chain, Crowd
from ...tiled.records import CHUNK, Gemm, Worklist, count
from ..dgrad import DGRAD_LOOPS
from ..formats import LOOPS, TileLoop
from ..pipeline.mailbox import PLAIN, allocate_mailbox
from ..pipeline.records import HALF_N, Tiling
from ..pipeline.rewrites import with_rewrites
from ..pipeline.ring import allocate_ring
from .consumer import consume_tiles
from .producers import produce_tokens, produce_weights
from .scheduler import schedule

_EARLY_LINES = gl.constexpr(256)  # for each block; twice as many cost more at 8 tokens than they gain at 256


@with_rewrites
@gluon.jit(do_not_specialize=["lead", "experts", "rows", "per_input_row", "scale_row_stride", "scale_block_stride"])
def hopper_tiled_gemm(
    low: gl.base_value,
    high: gl.base_value,
    down: gl.base_value,
    gemms: gl.tuple,
    arrays: gl.tuple,
    lead: gl.tensor,
    experts: gl.tensor,
    rows: gl.tensor,
    per_input_row: gl.tensor,
    scale_row_stride: gl.tensor,
    scale_block_stride: gl.tensor,
    ALLOCATE: gl.constexpr,
    LOAD_SCALES: gl.constexpr,
    MULTIPLY: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    TILING: gl.constexpr,
    shared_low: gl.base_value,
    shared_high: gl.base_value,
    shared_down: gl.base_value,
    shared: gl.tuple,
    BESIDE: gl.constexpr,
) -> None:
    """Descriptors, and numbers that must not cause a new compilation, only work as arguments of their own."""
    _run_roles(
        gemms,
        ((low, high), (down, down)),
        ((scale_row_stride, scale_block_stride), (gl.cdiv(gemms[0].outputs, HALF_N), 1)),
        shared,
        None if shared_low is None else ((shared_low, shared_high), (shared_down, shared_down)),
        None
        if shared_low is None
        else ((scale_row_stride, scale_block_stride), (gl.cdiv(shared[0].outputs, HALF_N), 1)),
        Worklist(arrays[0], arrays[1], arrays[2], arrays[3], lead, experts, rows, per_input_row),
        ALLOCATE,
        LOAD_SCALES,
        MULTIPLY,
        DECODE,
        ROW_FACTOR,
        TILING,
        BESIDE,
    )


@gluon.jit
def _run_roles(
    gemms: gl.tuple,
    descriptors: gl.tuple,
    scale_strides: gl.tuple,
    shared: gl.tuple,
    shared_descriptors: gl.tuple,
    shared_strides: gl.tuple,
    work: Worklist,
    ALLOCATE: gl.constexpr,
    LOAD_SCALES: gl.constexpr,
    MULTIPLY: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    TILING: gl.constexpr,
    BESIDE: gl.constexpr,
) -> None:
    _prefetch_first_weights(gemms[0].high, work)
    DTYPE: gl.constexpr = gemms[0].x.dtype.element_ty
    weights, weight_scales = ALLOCATE(DTYPE, TILING)
    ring = allocate_ring(weights, weight_scales, DTYPE, gemms[count(gemms.type) - 1].fusion.terms_in, TILING)
    mail = allocate_mailbox(TILING.block_ms[-1] // CHUNK, TILING.blocks)
    row_max = gl.allocate_shared_memory(gl.float32, [2, HALF_N], PLAIN)
    if BESIDE:  # the launch before has passed on all that this one reads, and its blocks leave as its queue empties
        release_fenced(True)
    else:
        pass_on(True)  # combine reads the plan early
    gl.warp_specialize(
        [
            (consume_tiles, (mail, ring, gemms, shared, work, row_max, MULTIPLY, DECODE, TILING, gl.constexpr(0))),
            (consume_tiles, (mail, ring, gemms, shared, work, row_max, MULTIPLY, DECODE, TILING, gl.constexpr(1))),
            (produce_tokens, (mail, ring, gemms, scale_strides, shared, shared_strides, work, TILING)),
            (produce_weights, (mail, ring, gemms, descriptors, shared, shared_descriptors, work, LOAD_SCALES, TILING)),
            (schedule, (mail, gemms, shared, work, ROW_FACTOR, TILING)),
        ],
        [4, 2, 1, 1],
        [232, 40, 40, 40],
    )
    await_previous(BESIDE)  # so that this launch ends after that one


@gluon.jit
def _prefetch_first_weights(matrix: FlatMatrix, work: Worklist) -> None:
    """Memory is idle while the routes are sorted, and the queue is likely to begin with the first expert."""
    BYTES: gl.constexpr = matrix.data.dtype.element_ty.primitive_bitwidth // 8
    line = gl.program_id(0) * _EARLY_LINES + gl.arange(0, _EARLY_LINES, gl.BlockedLayout([1], [32], [4], [0]))
    last_expert = (work.experts - 1).to(gl.int64) * matrix.expert_stride * BYTES
    prefetch(matrix.data.to(gl.int64) + gl.minimum(128 * line, last_expert))


def run_gemms(
    gemms: tuple[Gemm, ...],
    matrices: tuple[Rows, ...],
    work: Worklist,
    crowd: Crowd,
    gpu: Gpu,
    shared: Chain | None = None,
    beside: bool = False,
) -> None:
    weight, x, x_scale = matrices[0].weight, gemms[0].x, gemms[0].x_scale
    decoder, loop = DECODERS[weight.format], LOOPS[weight.format]
    codec, decode = codec_of(weight, x.dtype), decoder.decode
    if gemms[0].fusion.value.transposed:
        loop, decode = DGRAD_LOOPS[weight.format], DGRAD_LOOPS[weight.format].decode
    if crowd == "many" and gpu.multiprocessors % 2:  # its blocks could not all be paired
        crowd = "some"
    tiling = replace(loop.tiling(crowd, gemms, codec), codec=codec)
    if is_input_major(matrices[0].weight):
        tiling = replace(tiling, input_major=True, burst=1)
    launch(
        hopper_tiled_gemm,
        gpu.multiprocessors,
        *_describe(Chain(gemms, matrices), loop, tiling),
        gemms,
        tuple(work[:4]),
        *work[4:],
        *((0, 0) if x_scale is None else x_scale.stride()),
        *(loop.allocate, loop.load_scales, loop.multiply, decode, decoder.row_factor, tiling),
        *((None,) * 4 if shared is None else (*_describe(shared, loop, tiling), shared.gemms)),
        beside,
        num_warps=4,
        maxnreg=168,
        launch_pdl=chained(gpu),
    )


def _describe(chain: Chain, loop: TileLoop, tiling: Tiling) -> list[Any]:
    """Three descriptors, of which the last is None for a lone GEMM."""
    outputs = chain.gemms[0].outputs, chain.gemms[0].outputs, chain.gemms[-1].outputs
    descriptors = [loop.describe(rows, each, tiling) for rows, each in zip(chain.matrices, outputs, strict=False)]
    return descriptors + [None] * (3 - len(descriptors))
