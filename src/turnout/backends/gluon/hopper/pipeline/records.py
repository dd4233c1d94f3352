"""What the roles of the tiled kernel are given.

A tile's halves have 128 weight rows each, and it has up to 160 sorted rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

HALF_N = gl.constexpr(128)  # weight rows


@dataclass(frozen=True)
class Tiling:
    """How a weight format is multiplied."""

    block_ms: tuple[int, ...]  # a tile takes the first that holds its rows
    block_k: int  # inputs in a stage of the ring
    num_stages: int
    unchunked: tuple[int, ...] = ()  # the widths whose sums do not come as chunks of tokens
    staging: int = 8192  # bytes of shared memory through which a warpgroup's results leave
    burst: int = 1  # steps whose weights are asked for together: memory is up to 5% faster for 256 bytes of a row
    input_major: bool = False  # the weights are stored with the dimension that is summed over outermost
    codec: Any = None  # the format's
    notice: int = 3  # steps before a tile's last load at which the next is asked for
    blocks: int = 1  # or 2, which share a tile's rows out and its weights; see pairs.py
    fills: bool = False  # an expert's tiles are full but for the last, not of nearly equal width
    together: int = 0  # if not 0, a warpgroup's low and high outputs lie in one half, and alternate this many at a time


class Ring(NamedTuple):
    """The stages of shared memory between the producers and the consumers."""

    weights: Any  # two for each stage: low, high
    weight_scales: Any
    tokens: Any  # some parts for each stage: its rows in turn, or its two FP8 terms
    token_scales: Any
    full: Any
    empty: Any
    blocks: Any  # a constexpr: those that fill it


class Mailbox(NamedTuple):
    """Two slots in which the scheduler describes this block's tiles, in turn."""

    header: Any  # a `WorkTile`
    sources: Any  # the input row of each sorted row
    bias: Any  # for each weight row
    factor: Any  # likewise: what multiplies its finished sum
    token_factor: Any  # the same for each sorted row
    ticket: Any  # of a pair of blocks
    ticketed: Any  # barrier: that is there
    posted: Any  # barrier: the header is there
    described: Any  # barrier: so is the rest
    wanted: Any  # barrier: the weight producer will soon need another tile
    finished: Any  # barrier: both consumers have stored their results
