"""One persistent kernel for a layer's two GEMMs, or for a single grouped one; see `TiledKernel`."""

from dataclasses import dataclass, replace

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....device import Gpu
from ....weights import Rows
from ... import Layer, Matmul, Numerics
from ...common.launch import launch
from ...common.numerics import outputs_dtype, weights_of, wide_dtype
from ...common.pdl import chained, pass_on
from ..formats import DECODERS, codec_of
from ..intrinsics import sync_warps
from ..numerics import in_sixteen_bits
from ..operands import Codec
from ..tiled import Crowd
from ..tiled.queue import count_row_tiles, locate, take_ticket
from ..tiled.records import CHUNK, Gemm, Worklist, column_tiles, count
from .epilogue import finish
from .mainloop import multiply
from .tilings import HALF_N, WARPS, tiling

FEW_ROWS, TAKES_SHARED = 16, False
STEP_MICROSECONDS = {16: 0.9, 8: 0.9, 4: 0.51}


@dataclass(frozen=True)
class _Product:
    """What one GEMM's loops are compiled for."""

    inputs: int
    codec: Codec


def numerics(work: Layer | Matmul, narrow: bool) -> Numerics:
    if not codec_of(weights_of(work)[0], work.x.dtype).takes_fp8:
        return in_sixteen_bits(work)
    if work.precision == "high":
        x = work.x.dtype if work.x_scale is None else torch.float16
        return Numerics(x, torch.float16, outputs_dtype(work, torch.bfloat16), "row")
    return Numerics(wide_dtype(work), torch.bfloat16, outputs_dtype(work, torch.bfloat16))


@gluon.jit(do_not_specialize=["lead", "experts", "rows", "per_input_row"])
def ampere_tiled_gemm(
    gemms: gl.tuple,
    arrays: gl.tuple,
    lead: gl.tensor,
    experts: gl.tensor,
    rows: gl.tensor,
    per_input_row: gl.tensor,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    FIRST: gl.constexpr,
    SECOND: gl.constexpr,
    TILING: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Numbers that must not cause a new compilation only work as arguments of their own."""
    pass_on(PDL)  # combine reads the plan early
    _run_queue(
        gemms,
        Worklist(arrays[0], arrays[1], arrays[2], arrays[3], lead, experts, rows, per_input_row),
        LOAD,
        DECODE,
        ROW_FACTOR,
        FIRST,
        SECOND,
        TILING,
    )


@gluon.jit
def _run_queue(
    gemms: gl.tuple,
    work: Worklist,
    LOAD: gl.constexpr,
    DECODE: gl.constexpr,
    ROW_FACTOR: gl.constexpr,
    FIRST: gl.constexpr,
    SECOND: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    CHUNKS: gl.constexpr = TILING.block_ms[-1] // CHUNK
    ticket, row_tiles, begin = take_ticket(work), count_row_tiles(work, CHUNKS), 0
    for P in gl.static_range(count(gemms.type)):
        end = begin + row_tiles * column_tiles(gemms[P], HALF_N)
        while ticket < end:
            tile = locate(work, ticket - begin, gemms[P], P, CHUNKS, HALF_N)
            awaited = tile.siblings * column_tiles(gemms[0], HALF_N) if P else None
            sums = multiply(tile, gemms[P], work, awaited, LOAD, DECODE, SECOND if P else FIRST, TILING, 0)
            finish(sums, tile, gemms[P], work, ROW_FACTOR, SECOND if P else FIRST, TILING)
            if count(gemms.type) > P + 1:
                sync_warps()
                gl.atomic_add(work.counters + 1 + tile.expert, 1, sem="release")
            ticket = take_ticket(work)
        begin = end


def run_gemms(gemms: tuple[Gemm, ...], matrices: tuple[Rows, ...], work: Worklist, crowd: Crowd, gpu: Gpu) -> None:
    weight, narrow = matrices[0].weight, crowd == "few"
    decoder, pdl = DECODERS[weight.format], chained(gpu)
    codec = replace(codec_of(weight, gemms[0].x.dtype), read_once=narrow)
    first, second = _Product(gemms[0].inputs, codec), _Product(gemms[-1].inputs, codec)
    chosen = tiling(narrow, codec, (first.inputs, second.inputs))
    launch(
        ampere_tiled_gemm,
        chosen.resident_blocks(gpu),
        *(gemms, tuple(work[:4]), *work[4:]),
        *(decoder.load_item, decoder.decode, decoder.row_factor, first, second, chosen, pdl),
        num_warps=WARPS,
        maxnreg=chosen.maxnreg,
        launch_pdl=pdl,
    )
