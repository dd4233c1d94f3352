"""The tile loop for FP8 weights. Each step is one scale block: its product is scaled, then added in fp32."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .....formats.fp8_block import FP8
from .... import Layer, Matmul, Numerics
from ....common.numerics import outputs_dtype
from ...intrinsics import LANES, async_load
from ...operands import Codec, FlatMatrix
from ...tiled import Crowd
from ...tiled.records import Gemm
from ..pipeline.accumulators import SHARE, accumulator_layout, by_token, piece_start, piece_tokens, zero_sums
from ..pipeline.mailbox import PLAIN
from ..pipeline.records import HALF_N, Ring, Tiling
from ..pipeline.rewrites import begin_pieces, end_pieces
from ..pipeline.ring import await_full, release_stage, swizzled, tokens_in
from .dense import describe  # noqa: F401

_NARROW = Tiling(block_ms=(32, 64), block_k=128, num_stages=5, burst=2, notice=1)
# With 96 tokens a step takes as long as with 128, which have fewer scales to apply.
_WIDE = Tiling(block_ms=(32, 64, 128), block_k=128, num_stages=4, unchunked=(128,), burst=2, fills=True)
_TWO_TERMS = Tiling(block_ms=(32, 64, 96, 128), block_k=128, num_stages=3, unchunked=(128,))


def numerics(work: Layer | Matmul, narrow: bool) -> Numerics:
    """Two FP8 terms hold a value about as well as fp16 does, and still go through the FP8 tensor cores."""
    return Numerics(FP8, FP8, outputs_dtype(work, torch.bfloat16), "block", 2 if work.precision == "high" else 1)


def tiling(crowd: Crowd, gemms: tuple[Gemm, ...], codec: Codec) -> Tiling:
    if gemms[-1].fusion.value.terms_in == 2:
        return _TWO_TERMS
    return _NARROW if crowd == "few" else _WIDE


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(DTYPE, [2 * TILING.num_stages, HALF_N, TILING.block_k], swizzled(DTYPE)),
        gl.allocate_shared_memory(gl.float32, [TILING.num_stages, 4], PLAIN),
    )


@gluon.jit
def load_scales(
    target: gl.shared_memory_descriptor,
    gemm: Gemm,
    expert: gl.tensor,
    columns: gl.tuple,
    k: gl.tensor,
    CODEC: gl.constexpr,
) -> None:
    """A scale for each 64 rows, since up rows may start in the middle of a block, or alternate with gate rows."""
    if CODEC.block_scaled:
        quarter = gl.arange(0, 4, LANES)
        low = _scale_at(gemm.low, expert, gl.minimum(columns[0] + quarter % 2 * SHARE, gemm.outputs - 1), k)
        high = _scale_at(gemm.high, expert, gl.minimum(columns[1] + quarter % 2 * SHARE, gemm.outputs - 1), k)
        async_load(target, gl.where(quarter < 2, low, high))


@gluon.jit
def _scale_at(half: FlatMatrix, expert: gl.tensor, column: gl.tensor, k: gl.tensor) -> gl.tensor:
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
    BLOCK_M: gl.constexpr,
    TILING: gl.constexpr,
    DECODE: gl.constexpr,
) -> gl.tuple:
    if BLOCK_M == 2 * SHARE:
        sums = _multiply_by_tokens(ring, step, steps, TERMS, GROUP, TILING.codec.block_scaled)
    else:
        sums = by_token(_multiply_by_weights(ring, step, steps, TERMS, GROUP, BLOCK_M, TILING.codec.block_scaled))
    return sums


@gluon.jit
def _multiply_by_weights(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    TERMS: gl.constexpr,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    SCALED: gl.constexpr,
) -> gl.tuple:
    parts = zero_sums(ring, BLOCK_M)
    sums = parts + parts
    PIECES: gl.constexpr = len(parts)
    for k in range(steps):
        stage = await_full(ring, step + k)
        token_scales, added = (), ()
        for half in gl.static_range(2):
            weights = ring.weights.index(2 * stage + half).slice(GROUP * SHARE, SHARE)
            issued = ()
            begin_pieces()
            for i in gl.static_range(PIECES):
                part = parts[i]
                for term in gl.static_range(TERMS - 1, -1, -1):
                    tokens = piece_tokens(ring, stage, BLOCK_M, i, term).permute((1, 0))
                    part = warpgroup_mma(weights, tokens, part, use_acc=term < TERMS - 1, is_async=True)
                issued += (part,)
            end_pieces()
            for i in gl.static_range(PIECES if half == 0 else 0):
                scales = ring.token_scales.index(stage)
                scales = scales.slice(piece_start(BLOCK_M, scales.shape[0], i), parts[i].shape[1])
                token_scales += (scales.load(gl.SliceLayout(0, parts[i].type.layout))[None, :],)
            weight_scale = _weight_scale(ring, stage, 2 * half + GROUP) if SCALED else 1.0
            parts = [warpgroup_mma_wait(0, deps=[part]) for part in issued]
            if half == 1:
                release_stage(ring, step + k, True)
            for i in gl.static_range(PIECES):
                added += (_add_scaled(sums[half * PIECES + i], parts[i], token_scales[i] * weight_scale),)
        sums = added
    return sums


@gluon.jit
def _multiply_by_tokens(
    ring: Ring, step: gl.tensor, steps: gl.tensor, TERMS: gl.constexpr, GROUP: gl.constexpr, SCALED: gl.constexpr
) -> gl.tuple:
    """A full tile, with 64 tokens to a warpgroup: a thread then needs 2 tokens' scales, where 32 would spill."""
    LAYOUT: gl.constexpr = accumulator_layout(HALF_N, 8)
    part = gl.zeros([SHARE, HALF_N], gl.float32, LAYOUT)
    sums = part, part
    first_quarter = gl.arange(0, HALF_N, gl.SliceLayout(0, LAYOUT))[None, :] < SHARE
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
            first, second = token_scale, token_scale
            if SCALED:
                first *= _weight_scale(ring, stage, 2 * half)
                second *= _weight_scale(ring, stage, 2 * half + 1)
            part = warpgroup_mma_wait(0, deps=[issued])
            if half == 1:
                release_stage(ring, step + k, True)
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
