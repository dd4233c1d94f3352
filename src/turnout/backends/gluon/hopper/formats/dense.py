"""The tile loop for bf16 and fp16 weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .....weights import Rows
from ..pipeline.accumulators import SHARE, by_token, count_pieces, piece_tokens, zero_sums
from ..pipeline.records import HALF, Ring, Tiling
from ..pipeline.ring import await_full, hand_back, swizzled

_NARROW = Tiling(widths=(32, 64), step=64, stages=5, burst=2)
_WIDE = Tiling(widths=(32, 64, 96, 128, 160), step=64, stages=4, burst=2)
_BIASED = Tiling(widths=(32, 64, 96, 128), step=64, stages=4, burst=2)  # _WIDE leaves no room for biases
load_scales = None


def tiling(narrow: bool, terms: int, biased: bool) -> Tiling:
    return _NARROW if narrow else _BIASED if biased else _WIDE


def describe(rows: Rows, outputs: int, tiling: Tiling) -> TensorDescriptor:
    """A box is one half of a tile, one step deep."""
    data, (experts, _, inputs) = rows.weight.data, rows.weight.shape
    layout = gl.NVMMASharedLayout(128, 8 * data.itemsize, rank=3)
    if tiling.input_major:
        return TensorDescriptor.from_tensor(data.mT, [1, tiling.step, HALF.value], layout)
    shape, strides = [experts, outputs, inputs], [data.stride(0), data.stride(1) * rows.step, 1]
    return TensorDescriptor(data[:, rows.first :], shape, strides, [1, HALF.value, tiling.step], layout)


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    SHAPE: gl.constexpr = (TILING.step, HALF) if TILING.input_major else (HALF, TILING.step)
    weights = gl.allocate_shared_memory(DTYPE, [2 * TILING.stages, SHAPE[0], SHAPE[1]], swizzled(DTYPE))
    return weights, weights  # there are no scales, and a kernel's function cannot return None


@gluon.jit
def multiply(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    TERMS: gl.constexpr,
    GROUP: gl.constexpr,
    WIDTH: gl.constexpr,
    RUN: gl.constexpr,
) -> gl.tuple:
    """One step's products stay in flight while the next step's are issued."""
    PIECES: gl.constexpr = count_pieces(WIDTH)
    sums = [warpgroup_mma_init(zero) for zero in zero_sums(WIDTH, 16) + zero_sums(WIDTH, 16)]
    for k in range(steps):
        stage = await_full(ring, step + k)
        issued = ()
        for i in gl.static_range(2 * PIECES):
            weights = _share(ring.weights.index(2 * stage + i // PIECES), GROUP)
            tokens = piece_tokens(ring, stage, WIDTH, i % PIECES, 0)
            issued += (warpgroup_mma(weights, tokens.permute((1, 0)), sums[i], is_async=True),)
        sums = issued
        warpgroup_mma_wait(2 * PIECES, deps=sums)
        hand_back(ring, step + k - 1, k > 0)
    done = warpgroup_mma_wait(0, deps=sums)
    hand_back(ring, step + steps - 1, True)
    return by_token(done, RUN)


@gluon.jit
def _share(half: gl.shared_memory_descriptor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    if half.shape[0] == HALF:
        share = half.slice(GROUP * SHARE, SHARE)
    else:
        share = half.slice(GROUP * SHARE, SHARE, 1).permute((1, 0))
    return share
