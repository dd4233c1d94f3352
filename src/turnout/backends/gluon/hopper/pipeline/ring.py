"""The ring of stages. It never drains between tiles: step s, counted over a block's life, uses stage s % stages.

racecheck reports a write after a read where consumers load scales or tokens from a stage, and `async_load` later
fills it again. That is no race: the loads precede the sync in `release_stage`, one thread then arrives on `empty`, and
each producer waits for that. The tool does not follow that chain to an asynchronous copy, though it does to a plain
store: the mailbox's slots are freed in the same way, and get no such report.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...intrinsics import sync_warps
from .mailbox import PLAIN, allocate_barriers
from .records import Ring
from .rewrites import note_both_blocks


@gluon.constexpr_function
def swizzled(dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth)


@gluon.jit
def allocate_ring(
    weights: gl.shared_memory_descriptor,
    weight_scales: gl.shared_memory_descriptor,
    DTYPE: gl.constexpr,
    TERMS: gl.constexpr,
    TILING: gl.constexpr,
) -> Ring:
    """The format brings the stages of its weights; those of the tokens are alike for all."""
    WIDEST: gl.constexpr = TILING.block_ms[-1]
    PART: gl.constexpr = WIDEST & -WIDEST  # a view must be a power of two
    PARTS: gl.constexpr = TILING.num_stages * TERMS * (WIDEST // PART)
    return Ring(
        weights,
        weight_scales,
        gl.allocate_shared_memory(DTYPE, [PARTS, PART, TILING.block_k], swizzled(DTYPE)),
        gl.allocate_shared_memory(gl.float32, [TILING.num_stages, PART], PLAIN),
        allocate_barriers(TILING.num_stages, 1 + 32 + 64),  # the TMA's byte count, and every thread of both producers
        allocate_barriers(TILING.num_stages, 2 * TILING.blocks),
        gl.constexpr(TILING.blocks),
    )


@gluon.jit
def tokens_in(
    ring: Ring, stage: gl.tensor, ROW: gl.constexpr, ROWS: gl.constexpr, TERM: gl.constexpr
) -> gl.shared_memory_descriptor:
    PARTS: gl.constexpr = ring.tokens.shape[0] // ring.full.shape[0]
    PART: gl.constexpr = ring.tokens.shape[1]
    return ring.tokens.index(stage * PARTS + (ROW // PART + TERM)).slice(ROW % PART, ROWS)


@gluon.jit
def stage_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    """Unsigned, which halves the instructions."""
    return (step.to(gl.uint32) % ring.empty.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring: Ring, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // ring.empty.shape[0] & 1).to(gl.int32)


@gluon.jit
def await_empty(ring: Ring, step: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.empty.index(stage_of(ring, step)), _lap(ring, step) ^ 1)
    return stage_of(ring, step)


@gluon.jit
def await_full(ring: Ring, step: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.full.index(stage_of(ring, step)), _lap(ring, step))
    fence_async_shared()  # cp.async wrote the tokens through the generic proxy, and wgmma reads through the async one
    return stage_of(ring, step)


@gluon.jit
def release_stage(ring: Ring, step: gl.tensor, pred: gl.tensor) -> None:
    sync_warps()  # one thread arrives for the warpgroup
    if ring.blocks == 2:
        note_both_blocks()
    mbarrier.arrive(ring.empty.index(stage_of(ring, step)), pred=pred)
