"""FP8 weights, read as pairs of neighbouring inputs: shared memory transposes 16-bit values on their way out."""

from dataclasses import replace

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .....weights import Rows
from ...intrinsics import LANES, async_load
from ...operands import Codec
from ...tiled import Crowd
from ...tiled.records import Gemm
from ..pipeline.accumulators import accumulator_layout
from ..pipeline.dequant_loop import BLOCK_K, DECODED, DEPTH, multiply_decoded
from ..pipeline.mailbox import PLAIN
from ..pipeline.records import HALF_N, Ring, Tiling
from ..pipeline.ring import swizzled

BLOCK, multiply = (128, 128), multiply_decoded
_PAIRS = gl.constexpr(gl.DotOperandLayout(0, accumulator_layout(HALF_N.value, 16), 2))

# $2 holds the pairs of two outputs. $0 gets their even inputs, and $1 their odd ones.
_DECODE = gl.constexpr("""{ .reg .b16 p, q, e, o; .reg .b32 both; .reg .f32 pe, po, qe, qo;
mov.b32 {p, q}, $2;
cvt.rn.f16x2.e4m3x2 both, p; mov.b32 {e, o}, both; cvt.f32.f16 pe, e; cvt.f32.f16 po, o;
cvt.rn.f16x2.e4m3x2 both, q; mov.b32 {e, o}, both; cvt.f32.f16 qe, e; cvt.f32.f16 qo, o;
mul.f32 pe, pe, $3; mul.f32 po, po, $3; mul.f32 qe, qe, $4; mul.f32 qo, qo, $4;
cvt.rn.bf16x2.f32 $0, qe, pe; cvt.rn.bf16x2.f32 $1, qo, po; }""")


def tiling(crowd: Crowd, gemms: tuple[Gemm, ...], codec: Codec) -> Tiling:
    return replace(DECODED, num_stages=3, together=1)


def describe(rows: Rows, outputs: int, tiling: Tiling) -> TensorDescriptor:
    box, layout = [1, tiling.block_k, HALF_N.value // 2], gl.NVMMASharedLayout(128, 16, rank=3)
    return TensorDescriptor.from_tensor(rows.weight.data.view(torch.int16), box, layout)


@gluon.jit
def allocate(DTYPE: gl.constexpr, TILING: gl.constexpr) -> gl.tuple:
    return (
        gl.allocate_shared_memory(gl.int16, [2 * TILING.num_stages, BLOCK_K, HALF_N // 2], swizzled(gl.int16)),
        gl.allocate_shared_memory(gl.float32, [TILING.num_stages, 2], PLAIN),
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
    """A step of a half is one block."""
    block = gl.minimum(columns[0] + gl.arange(0, 2, LANES) * HALF_N, gemm.outputs - 1) // HALF_N
    within = k.to(gl.int64) * gemm.low.scale_row_stride + block.to(gl.int64) * gemm.low.scale_block_stride
    async_load(target, gemm.low.scale + expert.to(gl.int64) * gemm.low.scale_expert_stride + within)


@gluon.jit
def decode(ring: Ring, stage: gl.tensor, GROUP: gl.constexpr, PART: gl.constexpr) -> gl.tuple:
    pairs = ring.weights.index(2 * stage + GROUP).slice(PART * DEPTH, DEPTH).permute((1, 0)).load(_PAIRS)
    scale = ring.weight_scales.index(stage).slice(GROUP, 1).load(gl.BlockedLayout([1], [32], [4], [0])).item()
    scales = gl.full(pairs.shape, scale, gl.float32, _PAIRS)
    return gl.inline_asm_elementwise(_DECODE, "=r,=r,r,f,f", [pairs, scales], (gl.bfloat16, gl.bfloat16), True, 2)
