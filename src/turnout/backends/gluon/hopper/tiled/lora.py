"""LoRA's share of a tile, added to the sums while they are in registers.

A pass of its own would read and write the whole result again. The factors are so narrow that they go from memory
straight into the registers of the older mma, and need no room in the ring.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from ...tiled.queue import routes_of
from ...tiled.records import Gemm, LoraTerm, Worklist, WorkTile
from ..pipeline.accumulators import SHARE
from ..pipeline.records import HALF_N

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(index, _SUMS.value, 2)) for index in (0, 1))
_DEPTH = gl.constexpr(16)


@gluon.jit
def add_lora_term(
    sums: gl.tuple,
    term: LoraTerm,
    RANK: gl.constexpr,
    tile: WorkTile,
    gemm: Gemm,
    work: Worklist,
    GROUP: gl.constexpr,
    TOGETHER: gl.constexpr,
) -> gl.tuple:
    """`sums` are a tile loop's pieces [tokens, outputs]: the low half's, and then the high half's."""
    RUNS: gl.constexpr = len(sums) // 2
    BY_TOKENS: gl.constexpr = sums[0].shape[1] == HALF_N
    TOKENS: gl.constexpr = _LEFT if BY_TOKENS else _RIGHT
    OUTPUTS: gl.constexpr = _RIGHT if BY_TOKENS else _LEFT
    rows, columns, totals = (), (), ()
    for run in gl.static_range(RUNS):
        row = (GROUP * SHARE if BY_TOKENS else run * sums[0].shape[0]) + _along(sums[run].shape[0], TOKENS)
        rows += (term.rows + routes_of(work, tile, row).to(gl.int64) * RANK,)
    for half in gl.static_range(2):
        column = gl.minimum(tile.column + _columns(sums[0].shape[1], half, GROUP, TOGETHER, OUTPUTS), gemm.outputs - 1)
        start = term.data + tile.expert.to(gl.int64) * term.expert_stride
        columns += (start + column.to(gl.int64) * term.column_stride,)
    for i in gl.static_range(2 * RUNS):
        totals += (gl.convert_layout(sums[i] if BY_TOKENS else sums[i].permute(1, 0), _SUMS, assert_trivial=True),)

    for first in gl.static_range(0, RANK, _DEPTH):
        tokens = [_operand(each, first, 1, TOKENS) for each in rows]
        weights = [_operand(each, first, term.rank_stride, OUTPUTS) for each in columns]
        added = ()
        for i in gl.static_range(2 * RUNS):
            if BY_TOKENS:
                added += (mma_v2(tokens[i % RUNS], weights[i // RUNS], totals[i]),)
            else:
                added += (mma_v2(weights[i // RUNS], tokens[i % RUNS], totals[i]),)
        totals = added
    return totals if BY_TOKENS else [each.permute(1, 0) for each in totals]


@gluon.jit
def _along(SIZE: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    """The indices on an operand's side that is not summed over."""
    return gl.arange(0, SIZE, gl.SliceLayout(1 - OPERAND.operand_index, OPERAND))


@gluon.jit
def _columns(
    SIZE: gl.constexpr, WHICH: gl.constexpr, GROUP: gl.constexpr, TOGETHER: gl.constexpr, OPERAND: gl.constexpr
) -> gl.tensor:
    """Where in the tile a half's outputs lie."""
    index = _along(SIZE, OPERAND)
    if TOGETHER:
        index = GROUP * HALF_N + (index // TOGETHER * 2 + WHICH) * TOGETHER + index % TOGETHER
    else:
        index += WHICH * HALF_N + (0 if SIZE == HALF_N else GROUP * SHARE)
    return index


@gluon.jit
def _operand(starts: gl.tensor, first: gl.tensor, stride: gl.tensor, OPERAND: gl.constexpr) -> gl.tensor:
    SUMMED: gl.constexpr = 1 - OPERAND.operand_index
    along = (first + gl.arange(0, _DEPTH, gl.SliceLayout(1 - SUMMED, OPERAND))).to(gl.int64) * stride
    return gl.load(gl.expand_dims(starts, SUMMED) + gl.expand_dims(along, 1 - SUMMED))
