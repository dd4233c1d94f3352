"""The tile loop for bf16 and fp16 weights."""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .....weights import Rows
from .... import Layer, Matmul, Numerics
from ...numerics import in_sixteen_bits
from ...operands import Codec
from ...tiled import Crowd
from ...tiled.records import Gemm
from ..pipeline.accumulators import SHARE, by_token, piece_tokens, zero_sums
from ..pipeline.records import HALF_N, Ring, Tiling
from ..pipeline.rewrites import begin_pieces, end_pieces
from ..pipeline.ring import await_full, release_stage, swizzled

_NARROW = Tiling(block_ms=(32, 64), block_k=64, num_stages=5, burst=2, notice=1)
_WIDE = Tiling(block_ms=(32, 64, 96, 128, 160), block_k=64, num_stages=4, burst=2)
_ROOMY = Tiling(block_ms=(32, 64, 96, 128), block_k=64, num_stages=4, burst=2)  # _WIDE fills the shared memory
load_scales = None


def numerics(work: Layer | Matmul, narrow: bool) -> Numerics:
    return in_sixteen_bits(work)


def tiling(crowd: Crowd, gemms: tuple[Gemm, ...], codec: Codec) -> Tiling:
    needs_room = any(each is not None for gemm in gemms for each in (gemm.low.bias, gemm.high.bias, gemm.x_factor))
    chosen = _NARROW if crowd == "few" else _ROOMY if needs_room else _WIDE
    if crowd == "many":  # a pair takes longer to learn of its next tile
        return replace(chosen, blocks=2, burst=1, notice=6)
    return chosen


def describe(rows: Rows, outputs: int, tiling: Tiling) -> TensorDescriptor:
    """A box is one half of a tile, one step deep."""
    data, (experts, _, inputs) = rows.weight.data, rows.weight.shape
    layout = gl.NVMMASharedLayout(128, 8 * data.itemsize, rank=3)
    if tiling.input_major:
        return TensorDescriptor.from_tensor(data.mT, [1, tiling.block_k, HALF_N.value], layout)
    shape, strides = [experts, outputs, inputs], [data.stride(0), data.stride(1) * rows.step, 1]
    return TensorDescriptor(data[:, rows.first :], shape, strides, [1, HALF_N.value, tiling.block_k], layout)


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    SHAPE: gl.constexpr = (TILING.block_k, HALF_N) if TILING.input_major else (HALF_N, TILING.block_k)
    weights = gl.allocate_shared_memory(DTYPE, [2 * TILING.num_stages, SHAPE[0], SHAPE[1]], swizzled(DTYPE))
    return weights, weights  # there are no scales, and a kernel's function cannot return None


@gluon.jit
def multiply(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    TERMS: gl.constexpr,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    TILING: gl.constexpr,
    DECODE: gl.constexpr,
) -> gl.tuple:
    """One half's products stay in flight while the next half's are issued."""
    sums = [warpgroup_mma_init(zero) for zero in zero_sums(ring, BLOCK_M) + zero_sums(ring, BLOCK_M)]
    PIECES: gl.constexpr = len(sums) // 2
    for k in range(steps):
        stage = await_full(ring, step + k)
        tokens, issued = (), ()
        for i in gl.static_range(PIECES):
            tokens += (piece_tokens(ring, stage, BLOCK_M, i, 0).permute((1, 0)),)
        for half in gl.static_range(2):
            weights = _share(ring.weights.index(2 * stage + half), GROUP)
            begin_pieces()
            for i in gl.static_range(PIECES):
                issued += (warpgroup_mma(weights, tokens[i], sums[half * PIECES + i], is_async=True),)
            end_pieces()
            if half == 0:
                warpgroup_mma_wait(1, deps=issued)
                release_stage(ring, step + k - 1, k > 0)
        sums = issued
    done = warpgroup_mma_wait(0, deps=sums)
    release_stage(ring, step + steps - 1, True)
    return by_token(done)


@gluon.jit
def _share(half: gl.shared_memory_descriptor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    if half.shape[0] == HALF_N:
        share = half.slice(GROUP * SHARE, SHARE)
    else:
        share = half.slice(GROUP * SHARE, SHARE, 1).permute((1, 0))
    return share
