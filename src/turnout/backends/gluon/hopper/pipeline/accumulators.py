"""A warpgroup's share of a tile.

wgmma is 64 rows by any power of two from 8 to 256. With the weights on the 64-row side, a warpgroup takes 64 rows
of each half, and pays for no more tokens than the tile's width. A width that is not a power of two takes two pieces.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .records import Ring
from .ring import tokens_in

SHARE = gl.constexpr(64)


@gluon.constexpr_function
def count_pieces(width: int) -> int:
    return width.bit_count()


@gluon.constexpr_function
def piece_start(width: int, piece: int) -> int:
    return piece << width.bit_length() - 1


@gluon.constexpr_function
def piece_rows(width: int, piece: int) -> int:
    return width - piece_start(width, 1) if piece else piece_start(width, 1)


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def piece_tokens(
    ring: Ring, stage: gl.tensor, BLOCK_M: gl.constexpr, PIECE: gl.constexpr, TERM: gl.constexpr
) -> gl.shared_memory_descriptor:
    return tokens_in(ring, stage, piece_start(BLOCK_M, PIECE), piece_rows(BLOCK_M, PIECE), TERM)


@gluon.jit
def as_operand(weights: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(
        weights, gl.DotOperandLayout(0, SUMS, 32 // weights.dtype.primitive_bitwidth), assert_trivial=True
    )


@gluon.jit
def zero_sums(BLOCK_M: gl.constexpr, BITS: gl.constexpr) -> gl.tuple:
    """One for each piece of a half. Never start from a bias: ptxas then serialises every wgmma in the kernel."""
    sums = ()
    for i in gl.static_range(count_pieces(BLOCK_M)):
        sums += (
            gl.zeros([SHARE, piece_rows(BLOCK_M, i)], gl.float32, accumulator_layout(piece_rows(BLOCK_M, i), BITS)),
        )
    return sums


@gluon.jit
def by_token(sums: gl.tuple, MOST: gl.constexpr) -> gl.tuple:
    """Turns the sums to [tokens, outputs], in runs of at most MOST tokens. No value leaves its register."""
    return _halve(_halve([each.permute(1, 0) for each in sums], MOST), MOST)


@gluon.jit
def _halve(runs: gl.tuple, MOST: gl.constexpr) -> gl.tuple:
    halved = ()
    for i in gl.static_range(len(runs)):
        if runs[i].shape[0] > MOST:
            first, second = runs[i].reshape(2, runs[i].shape[0] // 2, SHARE).permute(1, 2, 0).split()
            halved += (first, second)
        else:
            halved += (runs[i],)
    return halved
