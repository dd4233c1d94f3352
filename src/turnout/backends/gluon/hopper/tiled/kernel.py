"""One persistent kernel for a layer's two GEMMs, or for a single grouped one.

Each block has five roles: a scheduler, a loader of weights, a loader of tokens, and two multipliers.

racecheck reports the bytes in which `warp_specialize` tells each warp its role, and `peaks` in the epilogue. A barrier
of all the threads concerned lies between each store and its loads; mailbox.py says why the tool reports them.
"""

from dataclasses import replace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .....device import Gpu
from .....weights import Rows
from ....common.launch import launch
from ...inputs import is_input_major
from ...intrinsics import run
from ..dgrad import fp8_block as transposed_fp8_block
from ..dgrad import mxfp4_packed as transposed_mxfp4
from ..formats import dense, fp8_block, mxfp4_packed
from ..pipeline.mailbox import PLAIN, allocate_mailbox
from ..pipeline.records import CHUNK, HALF, Phase, Routes, count
from ..pipeline.ring import allocate_ring
from .consumer import multiply_tiles
from .eviction import with_policies
from .producers import load_tokens, load_weights
from .scheduler import schedule

LOOPS: dict[str, Any] = {"dense": dense, "fp8_block": fp8_block, "mxfp4_packed": mxfp4_packed}
TRANSPOSED_LOOPS: dict[str, Any] = {"fp8_block": transposed_fp8_block, "mxfp4_packed": transposed_mxfp4}


@with_policies
@gluon.jit(do_not_specialize=["lead", "experts", "rows", "per_input_row", "scale_row_stride", "scale_block_stride"])
def hopper_tiled_gemm(
    low: gl.base_value,
    high: gl.base_value,
    down: gl.base_value,
    phases: gl.tuple,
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
    TILING: gl.constexpr,
) -> None:
    """Descriptors, and numbers that must not cause a new compilation, only work as arguments of their own."""
    _run_roles(
        phases,
        ((low, high), (down, down)),
        ((scale_row_stride, scale_block_stride), (gl.cdiv(phases[0].outputs, HALF), 1)),
        Routes(arrays[0], arrays[1], arrays[2], arrays[3], lead, experts, rows, per_input_row),
        ALLOCATE,
        LOAD_SCALES,
        MULTIPLY,
        TILING,
    )


@gluon.jit
def _run_roles(
    phases: gl.tuple,
    descriptors: gl.tuple,
    scale_strides: gl.tuple,
    work: Routes,
    ALLOCATE: gl.constexpr,
    LOAD_SCALES: gl.constexpr,
    MULTIPLY: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = phases[0].x.dtype.element_ty
    weights, weight_scales = ALLOCATE(DTYPE, TILING)
    ring = allocate_ring(weights, weight_scales, DTYPE, phases[count(phases.type) - 1].recipe.terms_in, TILING)
    mail = allocate_mailbox(TILING.widths[-1] // CHUNK)
    peaks = gl.allocate_shared_memory(gl.float32, [2, HALF], PLAIN)
    run("griddepcontrol.wait; griddepcontrol.launch_dependents;")  # in this order: combine reads the plan early
    gl.warp_specialize(
        [
            (multiply_tiles, (mail, ring, phases, work, peaks, MULTIPLY, TILING, gl.constexpr(0))),
            (multiply_tiles, (mail, ring, phases, work, peaks, MULTIPLY, TILING, gl.constexpr(1))),
            (load_tokens, (mail, ring, phases, scale_strides, work, TILING)),
            (load_weights, (mail, ring, phases, descriptors, LOAD_SCALES, TILING)),
            (schedule, (mail, phases, work, TILING)),
        ],
        [4, 2, 1, 1],
        [232, 40, 40, 40],
    )


def run_phases(phases: tuple[Phase, ...], matrices: tuple[Rows, ...], work: Routes, narrow: bool, gpu: Gpu) -> None:
    """`matrices` are the first phase's low and high halves, then the second phase's weight if there is one."""
    loops, x_scale = TRANSPOSED_LOOPS if phases[0].recipe.value.transposed else LOOPS, phases[0].x_scale
    loop = loops[matrices[0].weight.format]
    biased = any(rows.weight.bias is not None for rows in matrices)
    tiling = loop.tiling(narrow, phases[-1].recipe.value.terms_in, biased)
    if phases[-1].out.itemsize == 4:
        tiling = replace(tiling, run=32)  # there is room for 8 KiB
    if is_input_major(matrices[0].weight):
        tiling = replace(tiling, input_major=True, burst=1)
    outputs = phases[0].outputs, phases[0].outputs, phases[-1].outputs
    descriptors = [loop.describe(rows, each, tiling) for rows, each in zip(matrices, outputs, strict=False)]
    launch(
        hopper_tiled_gemm,
        gpu.multiprocessors,
        *(descriptors if len(descriptors) == 3 else (*descriptors, None)),
        phases,
        tuple(work[:4]),
        *work[4:],
        *((0, 0) if x_scale is None else x_scale.stride()),
        *(loop.allocate, loop.load_scales, loop.multiply, tiling),
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
    )
