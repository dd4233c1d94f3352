"""A warpgroup's share of a tile.

wgmma is 64 rows by any multiple of 8. With the weights on the 64-row side, a warpgroup takes 64 rows of each half, and
pays for no more tokens than the tile's width. Gluon's shapes are powers of two, so a width may take several pieces,
which `rewrites.py` makes one instruction again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...tiled.records import CHUNK
from .records import Ring
from .ring import tokens_in

SHARE = gl.constexpr(64)


@gluon.constexpr_function
def _piece_rows(width: int, most: int, piece: int) -> int:
    return min(most, 1 << (width - piece_start(width, most, piece)).bit_length() - 1)


@gluon.constexpr_function
def piece_start(width: int, most: int, piece: int) -> int:
    return piece * min(most, 1 << width.bit_length() - 1)


@gluon.constexpr_function
def _count_pieces(width: int, most: int) -> int:
    return -(-width // piece_start(width, most, 1))


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def piece_tokens(
    ring: Ring, stage: gl.tensor, BLOCK_M: gl.constexpr, PIECE: gl.constexpr, TERM: gl.constexpr
) -> gl.shared_memory_descriptor:
    MOST: gl.constexpr = ring.tokens.shape[1]
    return tokens_in(ring, stage, piece_start(BLOCK_M, MOST, PIECE), _piece_rows(BLOCK_M, MOST, PIECE), TERM)


@gluon.jit
def as_operand(weights: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(
        weights, gl.DotOperandLayout(0, SUMS, 32 // weights.dtype.primitive_bitwidth), assert_trivial=True
    )


@gluon.jit
def zero_sums(ring: Ring, BLOCK_M: gl.constexpr) -> gl.tuple:
    """One for each piece of a half. Never start from a bias: ptxas then serialises every wgmma in the kernel."""
    sums = ()
    for i in gl.static_range(_count_pieces(BLOCK_M, ring.tokens.shape[1])):
        sums += (_zeros(_piece_rows(BLOCK_M, ring.tokens.shape[1], i), ring.tokens.dtype.primitive_bitwidth),)
    return sums


@gluon.jit
def _zeros(TOKENS: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    return gl.zeros([SHARE, TOKENS], gl.float32, accumulator_layout(TOKENS, BITS))


@gluon.jit
def as_chunks(chunks: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    """A half's sums from `by_token` in the one type that all widths can have, with zeros up to WIDTH."""
    zeros, padded = _zeros(CHUNK, 16).permute(1, 0), ()
    for i in gl.static_range(WIDTH // CHUNK):
        padded += (gl.convert_layout(chunks[i], zeros.type.layout, assert_trivial=True) if i < len(chunks) else zeros,)
    return padded


@gluon.jit
def by_token(sums: gl.tuple) -> gl.tuple:
    """Turns the sums to [tokens, outputs], a chunk of tokens at a time. No value leaves its register."""
    return _halve(_halve([each.permute(1, 0) for each in sums]))


@gluon.jit
def _halve(runs: gl.tuple) -> gl.tuple:
    halved = ()
    for i in gl.static_range(len(runs)):
        if runs[i].shape[0] > CHUNK:
            first, second = runs[i].reshape(2, runs[i].shape[0] // 2, SHARE).permute(1, 2, 0).split()
            halved += (first, second)
        else:
            halved += (runs[i],)
    return halved
