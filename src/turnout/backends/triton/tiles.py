"""Tile sizes: a pure function of the sizes and of the GPU, with at most three answers for a given weight."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from ...device import Gpu


@dataclass(frozen=True)
class Tile:
    tokens: int
    weight_rows: int  # gate and up together
    depth: int  # inputs per step
    warps: int
    stages: int
    run: int = 8  # MXFP4: adjacent inputs that a lane holds of a tensor-core operand; 2 with Hopper's wgmma


class Kind(NamedTuple):
    x_bytes: int  # in shared memory, at most
    weight_bytes: float
    tiles: tuple[Tile, ...]  # narrowest first


# Scales that multiply each step's product need a second set of sums, which leaves registers for 64 tokens only.
# Two warps keep MXFP4's 16 tokens off wgmma, where Triton waits for each fragment that comes from registers.
KINDS = {
    "fp32": Kind(4, 4, (Tile(32, 64, 16, 4, 3),)),
    "16-bit": Kind(2, 2, (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 256, 32, 8, 4))),
    "unaligned 16-bit": Kind(2, 2, (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 128, 32, 8, 4))),
    "scaled 16-bit": Kind(2, 2, (Tile(16, 128, 64, 4, 4), Tile(32, 128, 64, 4, 4))),
    "fp8": Kind(1, 1, (Tile(16, 128, 128, 4, 4), Tile(64, 128, 64, 8, 4))),
    "decoded fp8": Kind(2, 1, (Tile(16, 128, 128, 4, 4), Tile(32, 128, 64, 4, 4))),
    "mxfp4": Kind(2, 0.625, (Tile(8, 128, 128, 4, 4), Tile(16, 64, 128, 2, 4), Tile(32, 128, 128, 4, 3))),
    "mxfp4, converted x": Kind(2, 0.625, (Tile(8, 128, 128, 4, 4), Tile(16, 64, 128, 2, 4))),
    "input-major mxfp4": Kind(2, 0.625, (Tile(16, 64, 128, 2, 4), Tile(32, 128, 128, 4, 3))),
}
# In place of the widest tile. On SM100 a thread holds whole rows of the sums, and so needs every token's scale.
WIDEST = {
    ("16-bit", 90): Tile(128, 256, 64, 8, 4),
    ("16-bit", 100): Tile(128, 256, 64, 8, 4),
    ("mxfp4", 90): Tile(64, 128, 128, 4, 3, run=2),
    ("input-major mxfp4", 90): Tile(64, 128, 128, 8, 3, run=2),
    ("fp8", 90): Tile(64, 128, 128, 8, 4),
    ("fp8", 100): Tile(32, 128, 128, 4, 4),
    ("decoded fp8", 90): Tile(64, 128, 64, 8, 4),
}


def choose_tile(kind: str, rows_per_expert: float | None, depth: int, gpu: Gpu) -> Tile:
    """A step may not exceed `depth`, a power of two. Without `rows_per_expert`, the tile is one for any batch."""
    tiles = _candidates(kind, depth, gpu)
    if rows_per_expert is None:
        return tiles[len(tiles) // 2]
    for tile in tiles:
        if rows_per_expert <= 0.6 * tile.tokens:  # counts vary, and a second tile reads the weights again
            break
    return tile


@cache
def _candidates(kind: str, depth: int, gpu: Gpu) -> tuple[Tile, ...]:
    *tiles, widest = KINDS[kind].tiles
    tiles.append(WIDEST.get((kind, gpu.capability), widest))
    return tuple(fit(replace(tile, depth=min(tile.depth, depth)), KINDS[kind], gpu) for tile in tiles)


def fit(tile: Tile, kind: Kind, gpu: Gpu) -> Tile:
    """Drops stages until shared memory holds them. Only SM90 and SM100 keep a buffer for the last stage."""
    buffers = gpu.shared_bytes // int(tile.depth * (tile.tokens * kind.x_bytes + tile.weight_rows * kind.weight_bytes))
    return replace(tile, stages=min(tile.stages, buffers + (gpu.capability not in (90, 100))))
