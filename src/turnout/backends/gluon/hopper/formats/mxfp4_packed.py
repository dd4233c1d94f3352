"""The tile loop for packed MXFP4 weights, which wgmma reads from the registers that they are decoded in."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .....weights import Rows
from ...formats.mxfp4_packed import GRANULE, STRIP, decode, strip_scales
from ...intrinsics import async_load
from ..pipeline.accumulators import SHARE, as_operand, by_token, count_pieces, piece_tokens, zero_sums
from ..pipeline.records import HALF, Phase, Ring, Tiling
from ..pipeline.ring import await_full, hand_back

STRIPS = gl.constexpr(HALF // STRIP)
_PLAIN_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
_PLAIN_SCALES = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 8, 4], [4, 1, 1], [2, 1, 0]))  # a strip for each warp

_NARROW = Tiling(widths=(8, 16, 32, 64), step=128, stages=6)
_WIDE = Tiling(widths=(16, 32, 64, 96, 128), step=128, stages=4)


def tiling(narrow: bool, terms: int, biased: bool) -> Tiling:
    return _NARROW if narrow else _WIDE


def describe(rows: Rows, outputs: int, tiling: Tiling) -> TensorDescriptor:
    data, (experts, _, inputs) = rows.weight.data, rows.weight.shape
    shape, box = [experts, outputs // STRIP.value, 2 * inputs], [1, STRIPS.value, 2 * tiling.step]
    first, strides = data[:, rows.first // STRIP.value :], [data.stride(0), data.stride(1), 1]
    return TensorDescriptor(first, shape, strides, box, gl.NVMMASharedLayout(0, 32, rank=3))


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = 8 * TILING.step // GRANULE
    words = gl.allocate_shared_memory(gl.int32, [2 * TILING.stages, STRIPS, ROWS, 16], _PLAIN_WORDS)
    return words, gl.allocate_shared_memory(gl.int32, [TILING.stages, 2 * STRIPS, ROWS], _PLAIN_SCALES)


@gluon.jit
def load_scales(
    target: gl.shared_memory_descriptor, phase: Phase, expert: gl.tensor, columns: gl.tuple, k: gl.tensor
) -> None:
    WORDS: gl.constexpr = target.shape[1]
    COPY: gl.constexpr = gl.BlockedLayout([1, 4], [128 // WORDS, WORDS // 4], [1, 1], [1, 0])
    strip = gl.arange(0, STRIPS, gl.SliceLayout(1, COPY))[:, None]
    word = k * WORDS + gl.arange(0, WORDS, gl.SliceLayout(0, COPY))[None, :]
    for i in gl.static_range(2):
        column = columns[i] + strip * STRIP
        row = strip_scales(phase.high if i else phase.low, expert, column)
        inside = (column < phase.outputs) & (word < phase.inputs // GRANULE * 8)
        async_load(target.slice(i * STRIPS, STRIPS), row.to(gl.pointer_type(gl.int32)) + word, inside)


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
    if WIDTH == 8:
        sums = _multiply_by_warps(ring, step, steps, GROUP, WIDTH)
    else:
        sums = _multiply_by_warpgroup(ring, step, steps, GROUP, WIDTH)
    return by_token(sums, RUN)


@gluon.jit
def _decode_share(
    ring: Ring, stage: gl.tensor, WHICH: gl.constexpr, GROUP: gl.constexpr, INDEX: gl.constexpr
) -> gl.tensor:
    """One granule of the warpgroup's rows of a half."""
    words = ring.weights.index(2 * stage + WHICH).slice(GROUP * 4, 4).slice(8 * INDEX, 8, 1)
    scales = ring.weight_scales.index(stage).slice(WHICH * STRIPS + GROUP * 4, 4).slice(8 * INDEX, 8, 1)
    return decode(words.load(_WORDS), scales.load(gl.SliceLayout(2, _WORDS))[:, :, None]).reshape(SHARE, GRANULE)


@gluon.jit
def _multiply_by_warps(
    ring: Ring, step: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tuple:
    """For 8 tokens the older mma is faster, as the decoding never waits for it."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    low = gl.zeros([SHARE, WIDTH], gl.float32, LAYOUT)
    high = gl.zeros_like(low)
    for k in range(steps):
        stage = await_full(ring, step + k)
        for granule in gl.static_range(ring.weights.shape[2] // 8):
            tokens = piece_tokens(ring, stage, WIDTH, 0, 0).slice(granule * GRANULE, GRANULE, 1)
            tokens = tokens.permute((1, 0)).load(gl.DotOperandLayout(1, LAYOUT, 2))
            low = mma_v2(as_operand(_decode_share(ring, stage, 0, GROUP, granule), LAYOUT), tokens, low)
            high = mma_v2(as_operand(_decode_share(ring, stage, 1, GROUP, granule), LAYOUT), tokens, high)
        hand_back(ring, step + k, True)
    return low, high


@gluon.jit
def _multiply_by_warpgroup(
    ring: Ring, step: gl.tensor, steps: gl.tensor, GROUP: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tuple:
    """Each decode overlaps the products before it. None is in flight between steps, or ptxas serialises them all."""
    PIECES: gl.constexpr = count_pieces(WIDTH)
    GRANULES: gl.constexpr = ring.weights.shape[2] // 8
    sums = zero_sums(WIDTH, 16) + zero_sums(WIDTH, 16)
    for k in range(steps):
        stage = await_full(ring, step + k)
        issued, fragments = sums, ()
        for granule in gl.static_range(GRANULES):
            before, issued = issued, ()
            for half in gl.static_range(2):
                weights = _decode_share(ring, stage, half, GROUP, granule)
                for i in gl.static_range(PIECES):
                    operand, total = as_operand(weights, gl.constexpr(sums[i].type.layout)), before[half * PIECES + i]
                    tokens = piece_tokens(ring, stage, WIDTH, i, 0).slice(granule * GRANULE, GRANULE, 1)
                    issued += (warpgroup_mma(operand, tokens.permute((1, 0)), total, is_async=True),)
                    fragments += (operand,)
        sums = warpgroup_mma_wait(0, deps=issued + fragments)[: 2 * PIECES]
        hand_back(ring, step + k, True)
    return sums
