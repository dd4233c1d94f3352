"""The grouped GEMM that sums over a weight's outputs: input gradients in every format, and both halves of LoRA.

Scales vary along that sum, so each tile of a weight is decoded, scaled and rounded to the rows' dtype on the chip.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...schedule import Plan, most_tiles
from ...weights import Rows
from .. import Matmul, Term
from ..common.launch import launch
from ..common.padding import whole_warps
from ..common.unrouted import fill_unrouted
from .decode import decode_fp8, decode_mxfp4, decode_packed_mxfp4
from .gemm import find_expert, matrix_of, span, split_place
from .gradient_tiles import Block, side_for, transposed_block
from .mainloop import Matrix, load_mxfp4_scales, load_rows


@dataclass(frozen=True)
class Reading:
    """What the loop over one weight is compiled for."""

    format: str
    block_outputs: int
    block_inputs: int
    run: int  # adjacent inputs of a tile that are sure to share an FP8 scale
    depth: int
    input_major: bool


class Factors(NamedTuple):
    """A `Term` as the kernel takes it."""

    rows: Any
    strides: tuple[int, ...]
    routes_per_row: int
    matrix: Matrix
    outputs: int
    reading: Any


@triton.jit(do_not_specialize=["offsets", "routes", "experts", "rows"])
def transposed_gemm(
    terms: tl.tuple,
    offsets: tl.tensor,
    routes: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    TERMS: tl.constexpr,
    ADD: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    strips = tl.cdiv(inputs, BLOCK.width)
    expert, first_tile = find_expert(offsets + 1, experts, rows, tl.program_id(0) // strips, EXPERT_SLOTS, BLOCK.height)
    if expert >= experts:
        return
    begin, end = span(offsets + 1, expert, experts, rows)
    tile, strip = split_place(tl.program_id(0) - first_tile * strips, tl.cdiv(end - begin, BLOCK.height), strips)
    row = begin + tile * BLOCK.height + tl.arange(0, BLOCK.height)
    route = tl.load(routes + tl.minimum(row, end - 1))  # rows past the end repeat the last, and are not stored
    first = strip * BLOCK.width

    total = tl.full([BLOCK.height, BLOCK.width], 0.0, tl.float32)
    for i in tl.static_range(TERMS):
        total = _add_term(total, terms[i], route, expert.to(tl.int64), first, inputs, BLOCK)

    column = first + tl.arange(0, BLOCK.width)[None, :]
    out += route.to(tl.int64)[:, None] * inputs + column
    inside = (row < end)[:, None] & (column < inputs)
    if ADD:
        total += tl.load(out, inside, 0.0).to(tl.float32)
    tl.store(out, total, inside)


@triton.jit
def _add_term(
    total: tl.tensor,
    term: Factors,
    route: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    READING: tl.constexpr = term.reading.value
    WIDTH: tl.constexpr = BLOCK.width
    STAGES: tl.constexpr = BLOCK.stages
    rows = term.rows + (route // term.routes_per_row).to(tl.int64)[:, None] * term.strides[0]
    tl.assume(term.outputs > 0)  # a path around the loop makes ptxas serialise wgmma
    for start in tl.range(0, term.outputs, READING.depth, num_stages=STAGES):
        output = start + tl.arange(0, READING.depth)
        left = tl.load(rows + output.to(tl.int64)[None, :] * term.strides[1], output[None, :] < term.outputs, 0.0)
        if READING.format == "dense":
            right = _load_dense(term, expert, output, first, inputs, WIDTH)
        elif READING.format == "mxfp4_packed":
            right = _load_packed(term, expert, start, first, inputs, READING.depth, WIDTH)
        else:
            output = tl.minimum(output, term.outputs - 1)  # these meet zeros
            if READING.format == "fp8_block":
                right = _load_fp8(term.matrix, expert, output, start, first, inputs, READING, WIDTH)
            else:
                right = _load_mxfp4(term.matrix, expert, output, first, inputs, WIDTH)
                if READING.input_major:  # Triton would fold the last reshape into shared memory, and fail to compile
                    right = tl.where((first + tl.arange(0, WIDTH) < inputs)[None, :], right, 0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    return total


@triton.jit
def _load_dense(
    term: Factors, expert: tl.tensor, output: tl.tensor, first: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    strides, row, column = term.matrix.strides, output[:, None], first + tl.arange(0, WIDTH)[None, :]
    at = expert * strides[0] + row.to(tl.int64) * strides[1] + column.to(tl.int64) * strides[2]
    return tl.load(term.matrix.data + at, (row < term.outputs) & (column < inputs), 0.0)


@triton.jit
def _load_fp8(
    matrix: Matrix,
    expert: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    READING: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    DEPTH: tl.constexpr = READING.depth
    RUNS: tl.constexpr = WIDTH // READING.run
    codes = load_rows(matrix, expert, output, first, inputs, WIDTH)
    if codes.dtype == tl.uint8:
        codes = decode_fp8(codes, tl.float16)
    strides = matrix.scale_strides
    if RUNS == 1 and READING.block_outputs % DEPTH == 0:  # the tile lies in one block
        row, column = tl.cast(start // READING.block_outputs, tl.int64), (first // READING.block_inputs).to(tl.int64)
        scales = tl.load(matrix.scale + expert * strides[0] + row * strides[1] + column * strides[2])
    else:
        row = (output // READING.block_outputs).to(tl.int64)[:, None]
        column = (tl.minimum(first + tl.arange(0, RUNS) * READING.run, inputs - 1) // READING.block_inputs).to(tl.int64)
        scales = tl.load(matrix.scale + expert * strides[0] + row * strides[1] + column[None, :] * strides[2])
        scales = scales[:, :, None].broadcast_to(DEPTH, RUNS, READING.run).reshape(DEPTH, WIDTH)
    return codes.to(tl.float32) * scales


@triton.jit
def _load_mxfp4(
    matrix: Matrix, expert: tl.tensor, output: tl.tensor, first: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    DEPTH: tl.constexpr = output.shape[0]
    codes = load_rows(matrix, expert, output, first // 128 * 64, inputs // 32 * 16, WIDTH // 2)
    scales = load_mxfp4_scales(matrix, expert, output, first, inputs, WIDTH // 32)
    return decode_mxfp4(codes.reshape(DEPTH, WIDTH // 32, 16), scales[:, :, None]).reshape(DEPTH, WIDTH)


@triton.jit
def _load_packed(
    term: Factors,
    expert: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """See `formats.mxfp4.packed`. Its tensors are contiguous, and scale bytes are loaded four to a word."""
    STRIPS: tl.constexpr = DEPTH // 16
    GRANULES: tl.constexpr = WIDTH // 64
    matrix, granules = term.matrix, inputs // 64
    strip = tl.minimum(start // 16 + tl.arange(0, STRIPS), term.outputs // 16 - 1).to(tl.int64)[:, None, None]
    granule = tl.minimum(first // 64 + tl.arange(0, GRANULES), granules - 1)[None, :, None]
    word = tl.arange(0, 128)[None, None, :]
    words = tl.load(matrix.data + expert * matrix.strides[0] + strip * matrix.strides[1] + granule * 128 + word)

    scales = matrix.scale + expert * matrix.scale_strides[0] + strip * matrix.scale_strides[1]
    scales = scales.to(tl.pointer_type(tl.int32))
    row = word // 16
    folded = tl.load(scales + granule * 8 + tl.arange(0, 8)[None, None, :])
    folded = folded[:, :, :, None].broadcast_to(STRIPS, GRANULES, 8, 16).reshape(words.shape) >> word % 4 * 8 & 255
    excess = tl.load(scales + granules * 8 + tl.arange(0, 4)[None, None, :]).reshape(STRIPS, 1, 2, 2)
    excess = excess.permute(0, 1, 3, 2)[:, :, :, None, :, None].broadcast_to(STRIPS, GRANULES, 2, 16, 2, 2)
    values = decode_packed_mxfp4(words, folded + (excess.reshape(words.shape) >> row % 4 * 8) - 253 & 255)

    values = values.reshape(STRIPS, GRANULES, 8, 4, 2, 2, 4, 2)  # ..., row, lane, lower rows, group, register, half
    return values.permute(0, 4, 2, 1, 5, 6, 3, 7).reshape(DEPTH, WIDTH)


def multiply(terms: tuple[Term, ...], plan: Plan, out: torch.Tensor, add: bool, gpu: Gpu | None) -> None:
    (rows, inputs), weight = out.shape, terms[0].weight
    experts = weight.shape[0]
    block = transposed_block(terms, gpu)
    launch(
        transposed_gemm,
        most_tiles(rows, experts, block.height) * -(-inputs // block.width),
        tuple([_factors(term, rows, block, gpu) for term in terms]),
        *(plan.offsets, plan.routes, experts, rows, out, inputs, len(terms), add, whole_warps(experts), block),
        num_warps=block.warps,
        num_stages=block.stages,
        maxnreg=block.registers,
    )
    if not add:
        fill_unrouted(Matmul(terms[0].rows, None, weight, plan, None, None, out, gpu))


def _factors(term: Term, routes: int, block: Block, gpu: Gpu | None) -> Factors:
    rows, weight = term
    outputs, (block_outputs, block_inputs) = weight.shape[1], weight.block or (0, 0)
    depth = min(block.depth, side_for(outputs))
    run, input_major = math.gcd(block_inputs, block.width), weight.data.stride(2) != 1
    reading = Reading(weight.format, block_outputs, block_inputs, run, depth, input_major)
    matrix = matrix_of(Rows(weight), gpu is not None and gpu.capability >= 89)._replace(bias=None, bias_strides=())
    return Factors(rows, rows.stride(), routes // rows.shape[0], matrix, outputs, tl.constexpr(reading))
