"""The tile loop for 4-bit weights in strips, which wgmma reads from the registers that they are decoded in."""

from dataclasses import replace

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.extra import libdevice
from triton.experimental.gluon.language.nvidia.hopper import mma_v2, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .....formats import FORMATS
from .....formats.fp8_block import FP8
from .....weights import Rows
from .... import Layer, Matmul, Numerics
from ....common.numerics import outputs_dtype, weights_of
from ....common.ordering import keep_order
from ....common.padding import padded
from ...formats.strips import mantissas, strip_scales
from ...fragments import GRANULE, STRIP
from ...intrinsics import async_load
from ...operands import Codec
from ...tiled import Crowd
from ...tiled.records import Gemm
from ..pipeline.accumulators import SHARE, as_operand, by_token, piece_tokens, zero_sums
from ..pipeline.records import HALF_N, Ring, Tiling
from ..pipeline.rewrites import begin_pieces, end_pieces
from ..pipeline.ring import await_full, release_stage
from . import dense

STRIPS = gl.constexpr(HALF_N // STRIP)
_PLAIN_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
_PLAIN_SCALES = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 8, 4], [4, 1, 1], [2, 1, 0]))  # a strip for each warp
_PRODUCT = gl.constexpr("mul.f32 $0, $1, $2;")

_NARROW = Tiling(block_ms=(8, 16, 32, 64), block_k=128, num_stages=6, unchunked=(8, 16), notice=6)
_WIDE = Tiling(block_ms=(32, 64, 96, 128), block_k=128, num_stages=4, notice=6)
_FP8 = Tiling(block_ms=(32, 64, 96, 128, 160), block_k=128, num_stages=5, notice=6)


def numerics(work: Layer | Matmul, narrow: bool) -> Numerics:
    """FP8 gains nothing while tiles are narrow, as they wait for memory."""
    may_round = work.precision in FORMATS[weights_of(work)[0].format].FP8_PRECISIONS
    if may_round and isinstance(work, Layer) and not narrow:
        return Numerics(FP8, FP8, outputs_dtype(work, torch.bfloat16), "row")
    return dense.numerics(work, narrow)


def tiling(crowd: Crowd, gemms: tuple[Gemm, ...], codec: Codec) -> Tiling:
    if gemms[0].x.dtype == FP8:
        return _FP8
    chosen = _NARROW if crowd == "few" else _WIDE
    if codec.lines <= 4:
        return chosen
    # More scales take the room of a stage, or of half the staging. fp32 results need all of the staging.
    in_fp32 = any(each is not None and each.dtype == torch.float32 for gemm in gemms for each in (gemm.out, gemm.kept))
    if crowd == "few" or in_fp32:
        return replace(chosen, num_stages=chosen.num_stages - 1)
    return replace(chosen, staging=4096)


def describe(rows: Rows, outputs: int, tiling: Tiling) -> TensorDescriptor:
    data, (experts, _, inputs) = rows.weight.data, rows.weight.shape
    shape, box = [experts, outputs // STRIP.value, 2 * inputs], [1, STRIPS.value, 2 * tiling.block_k]
    first, strides = data[:, rows.first // STRIP.value :], [data.stride(0), data.stride(1), 1]
    return TensorDescriptor(first, shape, strides, box, gl.NVMMASharedLayout(0, 32, rank=3))


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    ROWS: gl.constexpr = 8 * TILING.block_k // GRANULE
    words = gl.allocate_shared_memory(gl.int32, [2 * TILING.num_stages, STRIPS, ROWS, 16], _PLAIN_WORDS)
    return words, gl.allocate_shared_memory(
        gl.int32, [TILING.num_stages, 2 * STRIPS, 8 * padded(TILING.codec.lines)], _PLAIN_SCALES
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
    WORDS: gl.constexpr = target.shape[1]
    COPY: gl.constexpr = gl.BlockedLayout([1, 4], [128 // WORDS, WORDS // 4], [1, 1], [1, 0])
    strip = gl.arange(0, STRIPS, gl.SliceLayout(1, COPY))[:, None]
    word = gl.arange(0, WORDS, gl.SliceLayout(0, COPY))[None, :]
    for i in gl.static_range(2):
        column = columns[i] + strip * STRIP
        row = strip_scales(gemm.high if i else gemm.low, expert, column)
        inside = (column < gemm.outputs) & (word < 8 * CODEC.lines)
        async_load(
            target.slice(i * STRIPS, STRIPS), row.to(gl.pointer_type(gl.int32)) + (k * (8 * CODEC.lines) + word), inside
        )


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
    if BLOCK_M == 8:
        sums = _multiply_by_warps(ring, step, steps, GROUP, BLOCK_M, DECODE, gl.constexpr(TILING.codec))
    else:
        sums = _multiply_by_warpgroup(ring, step, steps, GROUP, BLOCK_M, DECODE, gl.constexpr(TILING.codec))
    return by_token(sums)


@gluon.jit
def _load_line(ring: Ring, stage: gl.tensor, WHICH: gl.constexpr, GROUP: gl.constexpr, LINE: gl.constexpr) -> gl.tensor:
    lines = ring.weight_scales.index(stage).slice(WHICH * STRIPS + GROUP * 4, 4)
    return lines.slice(8 * LINE, 8, 1).load(gl.SliceLayout(2, _WORDS))[:, :, None]


@gluon.jit
def _load_share(
    ring: Ring, stage: gl.tensor, WHICH: gl.constexpr, GROUP: gl.constexpr, INDEX: gl.constexpr, CODEC: gl.constexpr
) -> gl.tuple:
    """One granule of the warpgroup's rows of a half, and then the lines of its scales."""
    loaded = (ring.weights.index(2 * stage + WHICH).slice(GROUP * 4, 4).slice(8 * INDEX, 8, 1).load(_WORDS),)
    for line in gl.static_range(gl.constexpr(CODEC.lines)):  # the compiler drops those that this granule has no use for
        loaded += (_load_line(ring, stage, WHICH, GROUP, line),)
    return loaded


@gluon.jit
def _load_mantissas(ring: Ring, stage: gl.tensor, GROUP: gl.constexpr, CODEC: gl.constexpr) -> gl.tuple:
    low = mantissas(_load_line(ring, stage, 0, GROUP, 0), CODEC).reshape(SHARE)
    return low, mantissas(_load_line(ring, stage, 1, GROUP, 0), CODEC).reshape(SHARE)


@gluon.jit
def _scale_rows(sums: gl.tuple, factors: gl.tuple) -> gl.tuple:
    """`factors` has a tensor for each half.

    LLVM would repeat a plain product after the loop, from copies of sums in flight, and ptxas then serialises.
    """
    scaled = ()
    for i in gl.static_range(len(sums)):
        factor = gl.convert_layout(factors[2 * i // len(sums)], gl.SliceLayout(1, sums[i].type.layout), True)
        scaled += (gl.inline_asm_elementwise(_PRODUCT, "=f,f,f", [sums[i], factor[:, None]], gl.float32, True, 1),)
    return scaled


@gluon.jit
def _change_unit(sums: gl.tuple, old: gl.tuple, new: gl.tuple) -> gl.tuple:
    """With split scales, sums are kept in units of the step's mantissas. A second set would not fit in registers."""
    return _scale_rows(sums, (libdevice.fast_dividef(old[0], new[0]), libdevice.fast_dividef(old[1], new[1])))


@gluon.jit
def _decode_share(
    ring: Ring,
    stage: gl.tensor,
    WHICH: gl.constexpr,
    GROUP: gl.constexpr,
    INDEX: gl.constexpr,
    DECODE: gl.constexpr,
    CODEC: gl.constexpr,
) -> gl.tensor:
    loaded = _load_share(ring, stage, WHICH, GROUP, INDEX, CODEC)
    return DECODE(loaded[0], loaded[1:], INDEX, ring.tokens.dtype, CODEC).reshape(SHARE, GRANULE)


@gluon.jit
def _multiply_by_warps(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    DECODE: gl.constexpr,
    CODEC: gl.constexpr,
) -> gl.tuple:
    """For 8 tokens the older mma is faster, as the decoding never waits for it."""
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    low = gl.zeros([SHARE, BLOCK_M], gl.float32, LAYOUT)
    high = gl.zeros_like(low)
    unit = _load_mantissas(ring, await_full(ring, step), GROUP, CODEC) if CODEC.split_scales else ()
    for k in range(steps):
        stage = await_full(ring, step + k)
        if CODEC.split_scales:
            new_unit = _load_mantissas(ring, stage, GROUP, CODEC)
            low, high = _change_unit((low, high), unit, new_unit)
            unit = new_unit
        for granule in gl.static_range(ring.weights.shape[2] // 8):
            tokens = piece_tokens(ring, stage, BLOCK_M, 0, 0).slice(granule * GRANULE, GRANULE, 1)
            tokens = tokens.permute((1, 0)).load(gl.DotOperandLayout(1, LAYOUT, 2))
            low = mma_v2(as_operand(_decode_share(ring, stage, 0, GROUP, granule, DECODE, CODEC), LAYOUT), tokens, low)
            high = mma_v2(
                as_operand(_decode_share(ring, stage, 1, GROUP, granule, DECODE, CODEC), LAYOUT), tokens, high
            )
        release_stage(ring, step + k, True)
    return _scale_rows((low, high), unit) if CODEC.split_scales else (low, high)


@gluon.jit
def _multiply_by_warpgroup(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    DECODE: gl.constexpr,
    CODEC: gl.constexpr,
) -> gl.tuple:
    """Each decode overlaps the products before it. None is in flight between steps, or ptxas serialises them all."""
    sums = zero_sums(ring, BLOCK_M) + zero_sums(ring, BLOCK_M)
    PIECES: gl.constexpr = len(sums) // 2
    GRANULES: gl.constexpr = ring.weights.shape[2] // 8
    stage = await_full(ring, step)
    ahead = _load_share(ring, stage, 0, GROUP, 0, CODEC), _load_share(ring, stage, 1, GROUP, 0, CODEC)
    unit = _load_mantissas(ring, stage, GROUP, CODEC) if CODEC.split_scales else ()
    for k in range(steps):
        issued, fragments = sums, ()
        for granule in gl.static_range(GRANULES):
            before, issued, loaded, tokens = issued, (), (), ()
            for i in gl.static_range(PIECES):
                rows = piece_tokens(ring, stage, BLOCK_M, i, 0)
                tokens += (rows.slice(granule * GRANULE, GRANULE, 1).permute((1, 0)),)
            for half in gl.static_range(2):
                weights = DECODE(ahead[half][0], ahead[half][1:], granule, ring.tokens.dtype, CODEC)
                weights = weights.reshape(SHARE, GRANULE)
                begin_pieces()
                for i in gl.static_range(PIECES):
                    operand = as_operand(weights, gl.constexpr(sums[i].type.layout))
                    issued += (warpgroup_mma(operand, tokens[i], before[half * PIECES + i], is_async=True),)
                    if not operand.dtype.is_fp8():  # Triton cannot name 8-bit values in a wait
                        fragments += (operand,)
                end_pieces()
                if granule + 1 < GRANULES:
                    loaded += (_load_share(ring, stage, half, GROUP, granule + 1, CODEC),)
            ahead = loaded
            if granule == 0 and BLOCK_M == 128 and CODEC.groups == 4:
                keep_order()  # or ptxas 12.9 decodes so early that it spills
        stage = await_full(ring, step + gl.minimum(k + 1, steps - 1))
        ahead = _load_share(ring, stage, 0, GROUP, 0, CODEC), _load_share(ring, stage, 1, GROUP, 0, CODEC)
        new_unit = _load_mantissas(ring, stage, GROUP, CODEC) if CODEC.split_scales else ()
        sums = warpgroup_mma_wait(0, deps=issued + fragments)[: 2 * PIECES]
        release_stage(ring, step + k, True)
        if CODEC.split_scales:
            sums, unit = _change_unit(sums, unit, new_unit), new_unit
    return _scale_rows(sums, unit) if CODEC.split_scales else sums
