"""The tile loop for FP8 weights. Each step is one scale block: its product is scaled, then added in fp32."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...intrinsics import LANES, async_load
from ...operands import Matrix
from ..pipeline.accumulators import (
    SHARE,
    accumulator_layout,
    by_token,
    count_pieces,
    piece_rows,
    piece_start,
    piece_tokens,
    zero_sums,
)
from ..pipeline.mailbox import PLAIN
from ..pipeline.records import HALF, Phase, Ring, Tiling
from ..pipeline.ring import await_full, hand_back, swizzled, tokens_in
from .dense import describe  # noqa: F401

_NARROW = Tiling(widths=(32, 64), step=128, stages=5, run=32, burst=2)
_WIDE = Tiling(widths=(32, 64, 96, 128), step=128, stages=4, run=32, burst=2)
_TWO_TERMS = Tiling(widths=(32, 64, 96, 128), step=128, stages=3, run=32)


def tiling(narrow: bool, terms: int, biased: bool) -> Tiling:
    if terms == 2:
        return _TWO_TERMS
    return _NARROW if narrow else _WIDE


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(DTYPE, [2 * TILING.stages, HALF, TILING.step], swizzled(DTYPE)),
        gl.allocate_shared_memory(gl.float32, [TILING.stages, 4], PLAIN),
    )


@gluon.jit
def load_scales(
    target: gl.shared_memory_descriptor, phase: Phase, expert: gl.tensor, columns: gl.tuple, k: gl.tensor
) -> None:
    """A scale for each 64 rows, since up rows may start in the middle of a block, or alternate with gate rows."""
    quarter = gl.arange(0, 4, LANES)
    low = _scale_at(phase.low, expert, gl.minimum(columns[0] + quarter % 2 * SHARE, phase.outputs - 1), k)
    high = _scale_at(phase.high, expert, gl.minimum(columns[1] + quarter % 2 * SHARE, phase.outputs - 1), k)
    async_load(target, gl.where(quarter < 2, low, high))


@gluon.jit
def _scale_at(half: Matrix, expert: gl.tensor, column: gl.tensor, k: gl.tensor) -> gl.tensor:
    block = (half.first + column * half.step) // 128
    within = block * half.scale_row_stride + k * half.scale_block_stride
    return half.scale + expert.to(gl.int64) * half.scale_expert_stride + within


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
    if WIDTH == 2 * SHARE:
        sums = _multiply_by_tokens(ring, step, steps, TERMS, GROUP)
    else:
        sums = by_token(_multiply_by_weights(ring, step, steps, TERMS, GROUP, WIDTH), RUN)
    return sums


@gluon.jit
def _multiply_by_weights(
    ring: Ring, step: gl.tensor, steps: gl.tensor, TERMS: gl.constexpr, GROUP: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tuple:
    PIECES: gl.constexpr = count_pieces(WIDTH)
    sums, parts = zero_sums(WIDTH, 8) + zero_sums(WIDTH, 8), zero_sums(WIDTH, 8)
    for k in range(steps):
        stage = await_full(ring, step + k)
        token_scales, added = (), ()
        for half in gl.static_range(2):
            weights = ring.weights.index(2 * stage + half).slice(GROUP * SHARE, SHARE)
            issued = ()
            for i in gl.static_range(PIECES):
                part = parts[i]
                for term in gl.static_range(TERMS - 1, -1, -1):
                    tokens = piece_tokens(ring, stage, WIDTH, i, term).permute((1, 0))
                    part = warpgroup_mma(weights, tokens, part, use_acc=term < TERMS - 1, is_async=True)
                issued += (part,)
            for i in gl.static_range(PIECES if half == 0 else 0):
                scales = ring.token_scales.index(stage).slice(piece_start(WIDTH, i), piece_rows(WIDTH, i))
                token_scales += (scales.load(gl.SliceLayout(0, parts[i].type.layout))[None, :],)
            weight_scale = _weight_scale(ring, stage, 2 * half + GROUP)
            parts = [warpgroup_mma_wait(0, deps=[part]) for part in issued]
            if half == 1:
                hand_back(ring, step + k, True)
            for i in gl.static_range(PIECES):
                added += (_add_scaled(sums[half * PIECES + i], parts[i], token_scales[i] * weight_scale),)
        sums = added
    return sums


@gluon.jit
def _multiply_by_tokens(
    ring: Ring, step: gl.tensor, steps: gl.tensor, TERMS: gl.constexpr, GROUP: gl.constexpr
) -> gl.tuple:
    """A full tile, with 64 tokens to a warpgroup: a thread then needs 2 tokens' scales, where 32 would spill."""
    LAYOUT: gl.constexpr = accumulator_layout(HALF, 8)
    part = gl.zeros([SHARE, HALF], gl.float32, LAYOUT)
    sums = part, part
    first_quarter = gl.arange(0, HALF, gl.SliceLayout(0, LAYOUT))[None, :] < SHARE
    for k in range(steps):
        stage = await_full(ring, step + k)
        added = ()
        for half in gl.static_range(2):
            weights = ring.weights.index(2 * stage + half).permute((1, 0))
            issued = part
            for term in gl.static_range(TERMS - 1, -1, -1):
                tokens = tokens_in(ring, stage, GROUP * SHARE, SHARE, term)
                issued = warpgroup_mma(tokens, weights, issued, use_acc=term < TERMS - 1, is_async=True)
            if half == 0:
                scales = ring.token_scales.index(stage).slice(GROUP * SHARE, SHARE)
                token_scale = scales.load(gl.SliceLayout(1, LAYOUT))[:, None]
            first = token_scale * _weight_scale(ring, stage, 2 * half)
            second = token_scale * _weight_scale(ring, stage, 2 * half + 1)
            part = warpgroup_mma_wait(0, deps=[issued])
            if half == 1:
                hand_back(ring, step + k, True)
            added += (_add_scaled(sums[half], part, gl.where(first_quarter, first, second)),)
        sums = added
    return sums


@gluon.jit
def _weight_scale(ring: Ring, stage: gl.tensor, QUARTER: gl.constexpr) -> gl.tensor:
    return ring.weight_scales.index(stage).slice(QUARTER, 1).load(gl.BlockedLayout([1], [32], [4], [0])).item()


@gluon.jit
def _add_scaled(total: gl.tensor, part: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """Marked impure: else LLVM sinks it below the next wgmma, two parts stay alive, and registers spill."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [part, scale, total], gl.float32, False, 1
    )
