"""Tile sizes: a pure function of the sizes and of the GPU, with at most four answers for a given weight.

Those of the gradient GEMMs do not depend on the token count.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from ...device import Gpu
from .. import Term
from ..common.padding import power_of_two


@dataclass(frozen=True)
class Tile:
    """M is the tokens, N the weight's rows (gate and up together) and K what is summed over.

    In the two gradient GEMMs, M and N are the result's rows and columns.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    run: int = 8  # e2m1: adjacent inputs that a lane holds of a tensor-core operand; 2 with wgmma, 32 in order
    maxnreg: int | None = None  # with no stated budget, ptxas may spill to fit one more program on an SM
    piece: int = 256  # the most rows in one product, whose sums need registers of their own until they are scaled
    tokens_first: bool = False  # tokens are the left operand, so a thread holds few of them and needs few scales
    decode_once: bool = False  # and share the weights through shared memory, as several warps multiply each
    tcgen05: bool = False

    @property
    def is_wide(self) -> bool:
        return self.block_m > 64


class TileKind(NamedTuple):
    x_bytes: int  # in shared memory, at most
    weight_bytes: float
    tiles: tuple[Tile, ...]  # narrowest first
    scales_products: bool = False  # so a step must lie within one of the weight's blocks


_NARROW_4_BIT = Tile(16, 64, 64, 2, 3, maxnreg=255), Tile(32, 64, 64, 2, 3, maxnreg=255)
_NARROW_E2M1 = Tile(8, 128, 128, 4, 4), Tile(16, 64, 128, 2, 4)
_NARROW_FP8, _MIDDLE_FP8 = Tile(16, 128, 128, 4, 4), Tile(64, 128, 64, 8, 4)
# On SM90, decoded weights must not come first: Triton 3.6 overwrites their registers while wgmma may still read them.
# "scaled 4-bit" is safe, as it waits for each product.
_WIDE = Tile(128, 128, 64, 8, 4, run=32, maxnreg=255, tokens_first=True)
_DECODED = replace(_WIDE, num_stages=3, decode_once=True)
_WIDE_FP8 = Tile(128, 256, 128, 8, 4, piece=128, tokens_first=True)

# Where a step has a scale for each token and another for each row, 128 tokens would spill.
# Two warps keep e2m1's 16 tokens off wgmma, where Triton waits for each fragment that comes from registers.
KINDS = {
    "fp32": TileKind(4, 4, (Tile(32, 64, 16, 4, 3),)),
    "16-bit": TileKind(2, 2, (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 256, 32, 8, 4))),
    "unaligned 16-bit": TileKind(2, 2, (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 128, 32, 8, 4))),
    "scaled 16-bit": TileKind(2, 2, (Tile(16, 128, 64, 4, 4), Tile(32, 128, 64, 4, 4), _WIDE)),
    "fp8": TileKind(1, 1, (_NARROW_FP8, _MIDDLE_FP8, _WIDE), True),
    "irregular fp8": TileKind(1, 1, (_NARROW_FP8, _MIDDLE_FP8), True),
    "decoded fp8": TileKind(2, 1, (_NARROW_FP8, Tile(32, 128, 64, 4, 4), _DECODED), True),
    "irregular decoded fp8": TileKind(2, 1, (_NARROW_FP8, Tile(32, 128, 64, 4, 4)), True),
    "scaled 4-bit": TileKind(2, 2, (*_NARROW_4_BIT, replace(_DECODED, tokens_first=False)), True),
    "twice scaled 4-bit": TileKind(2, 2, _NARROW_4_BIT, True),
    "4-bit": TileKind(2, 2, (_NARROW_4_BIT[0], Tile(64, 128, 64, 4, 3, maxnreg=255), _DECODED)),
    "narrow 4-bit": TileKind(2, 2, (*_NARROW_4_BIT, _DECODED)),
    "e2m1": TileKind(2, 0.625, (*_NARROW_E2M1, Tile(32, 128, 128, 4, 3), _DECODED)),
    "e2m1, converted x": TileKind(2, 0.625, (*_NARROW_E2M1, _DECODED)),
    "input-major e2m1": TileKind(2, 0.625, (_NARROW_E2M1[1], Tile(32, 128, 128, 4, 3), _DECODED)),
    "e2m1 by fp8": TileKind(1, 0.625, (Tile(32, 256, 128, 4, 4, run=32), Tile(128, 256, 128, 8, 4, run=32))),
}
# By kind and family of GPUs, in place of that many of the widest tiles.
WIDEST = {
    ("16-bit", 90): (Tile(128, 256, 64, 8, 4),),
    ("16-bit", 100): (Tile(128, 256, 64, 8, 4),),
    ("4-bit", 90): (Tile(64, 64, 64, 2, 3, maxnreg=255), _DECODED),
    ("fp8", 90): (replace(_NARROW_FP8, block_n=256), replace(_WIDE_FP8, block_m=64), _WIDE_FP8),
    ("fp8", 100): (Tile(32, 128, 128, 4, 4), replace(_WIDE, block_k=128)),
    ("irregular fp8", 90): (Tile(64, 128, 128, 8, 4),),
    ("irregular fp8", 100): (Tile(32, 128, 128, 4, 4),),
    ("decoded fp8", 90): (Tile(64, 128, 64, 8, 4), _DECODED),
    ("irregular decoded fp8", 90): (Tile(64, 128, 64, 8, 4),),
    ("e2m1", 90): (Tile(64, 128, 128, 4, 3, run=2), _DECODED),
    ("input-major e2m1", 90): (Tile(64, 128, 128, 8, 3, run=2), _DECODED),
}
_FILL = 0.6  # counts vary, and a second tile reads the weights again


def has_tcgen05(gpu: Gpu | None) -> bool:
    """SM100 and SM103."""
    return gpu is not None and gpu.capability // 10 == 10


def choose_tile(kind: str, rows_per_expert: float | None, block_k: int, gpu: Gpu) -> Tile:
    """A step may not exceed `block_k`, a power of two. Without `rows_per_expert`, the tile is one for any batch."""
    tiles = _candidates(kind, block_k, gpu)
    narrow = [tile for tile in tiles if not tile.is_wide]
    if rows_per_expert is None:
        return narrow[len(narrow) // 2]
    for tile in tiles if rows_per_expert > _FILL * 64 else narrow:
        if rows_per_expert <= _FILL * tile.block_m:
            break
    return tile


@cache
def _candidates(kind: str, block_k: int, gpu: Gpu) -> tuple[Tile, ...]:
    tiles, own = KINDS[kind].tiles, WIDEST.get((kind, 100 if has_tcgen05(gpu) else gpu.capability), ())
    tiles = tiles[: len(tiles) - len(own)] + own
    return tuple(fit(replace(tile, block_k=min(tile.block_k, block_k)), KINDS[kind], gpu) for tile in tiles)


def fit(tile: Tile, kind: TileKind, gpu: Gpu) -> Tile:
    """Drops stages until shared memory holds them. Only wgmma and tcgen05 keep a buffer for the last stage."""
    buffers = gpu.shared_bytes // int(tile.block_k * (tile.block_m * kind.x_bytes + tile.block_n * kind.weight_bytes))
    stages = buffers + (gpu.capability != 90 and not has_tcgen05(gpu))
    return replace(tile, num_stages=min(tile.num_stages, stages), tcgen05=has_tcgen05(gpu))


LOW_RANK = 64  # up to this side a product is bound by memory, and wants many small programs

# By kind, and by capability where that has a tile of its own. Decoding does not overlap with a program's own
# products, so quantised tiles are small enough for two programs to share an SM.
DGRAD = {
    "shrink": Tile(128, LOW_RANK, 64, 4, 4),
    "expand": Tile(64, 128, LOW_RANK, 4, 1),
    "small": Tile(64, 128, 16, 4, 2),
    "large": Tile(128, 128, 32, 8, 4),
    "quantised": Tile(128, 128, 32, 8, 3),
    ("large", 90): Tile(128, 256, 64, 8, 4),
    ("quantised", 90): Tile(128, 128, 64, 4, 3),
}
# Routes are loaded first and rows through them, and each of the two gets half of the stages.
WGRAD = {
    "narrow": Tile(128, LOW_RANK, 64, 4, 5, maxnreg=255),
    "small": Tile(64, 64, 16, 4, 3),
    "large": Tile(128, 128, 32, 8, 5),
    ("narrow", 90): Tile(256, LOW_RANK, 32, 4, 7),
    ("large", 90): Tile(128, 128, 64, 4, 5),
}


def side_for(size: int) -> int:
    """The least side of a tensor-core operand that covers `size`."""
    return max(16, power_of_two(size))


def dgrad_tile(terms: tuple[Term, ...], gpu: Gpu | None) -> Tile:
    rows, weight = terms[0]
    _, outputs, inputs = weight.shape
    if weight.is_quantized:
        return _look_up(DGRAD, "small" if outputs % 16 or inputs % 16 else "quantised", gpu)
    if rows.dtype == torch.float32 or max(outputs, inputs) % 16:
        kind = "small"
    elif min(outputs, inputs) <= LOW_RANK:
        kind = "shrink" if inputs < outputs else "expand"
    else:
        kind = "small" if min(outputs, inputs) % 16 else "large"
    tile = _look_up(DGRAD, kind, gpu)
    return replace(tile, block_n=min(tile.block_n, side_for(inputs)))


def wgrad_tile(height: int, width: int, dtype: torch.dtype, gpu: Gpu | None) -> Tile:
    """Rows that are not a multiple of 16 are loaded a value at a time, which takes many registers."""
    if dtype == torch.float32 or height % 16 or (width > LOW_RANK and width % 16):
        kind = "small"
    else:
        kind = "narrow" if width <= LOW_RANK else "large"
    tile = _look_up(WGRAD, kind, gpu)
    return replace(tile, block_n=min(tile.block_n, side_for(width)))


def _look_up(table: dict[Any, Tile], kind: str, gpu: Gpu | None) -> Tile:
    return table.get((kind, gpu and gpu.capability), table[kind])
