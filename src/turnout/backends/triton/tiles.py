"""Tile sizes: a pure function of the sizes and of the GPU, with at most three answers for a given weight."""

from dataclasses import dataclass, replace
from functools import cache

from ...device import Gpu


@dataclass(frozen=True)
class Tile:
    tokens: int
    weight_rows: int  # gate and up together
    depth: int  # inputs per step
    warps: int
    stages: int
    run: int = 8  # MXFP4: adjacent inputs that a lane holds of a tensor-core operand; 2 with Hopper's wgmma


# Narrowest first. "scaled" needs a second set of sums, to scale each step's product before adding it.
# Two warps keep MXFP4's 16 tokens off Hopper's wgmma, which would wait for every fragment that it reads from registers.
_TILES = {
    "fp32": (Tile(32, 64, 16, 4, 3),),
    "plain": (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 4), Tile(128, 256, 64, 8, 4)),
    "scaled": (Tile(16, 128, 128, 4, 4), Tile(64, 128, 128, 8, 4)),
    "mxfp4": (Tile(8, 128, 128, 4, 4), Tile(16, 64, 128, 2, 4), Tile(32, 128, 128, 4, 3)),
}
_MXFP4_WGMMA = Tile(64, 128, 128, 4, 3, run=2)


def choose_tile(
    kind: str, rows_per_expert: float | None, gpu: Gpu, *, x_bytes: int, weight_bytes: float, depth: int
) -> Tile:
    """`depth` is a power of two that a step may not exceed. For a tile that suits any batch, give no `rows_per_expert`."""
    tiles = _candidates(kind, gpu, x_bytes, weight_bytes, depth)
    if rows_per_expert is None:
        return tiles[len(tiles) // 2]
    for tile in tiles:
        if rows_per_expert <= 0.6 * tile.tokens:  # counts vary, and a second tile reads the weights again
            break
    return tile


@cache
def _candidates(kind: str, gpu: Gpu, x_bytes: int, weight_bytes: float, depth: int) -> tuple[Tile, ...]:
    tiles = _TILES[kind]
    if kind == "mxfp4" and gpu.capability == 90:
        tiles = (*tiles[:-1], _MXFP4_WGMMA)
    return tuple(_fit(replace(tile, depth=min(tile.depth, depth)), gpu, x_bytes, weight_bytes) for tile in tiles)


def _fit(tile: Tile, gpu: Gpu, x_bytes: int, weight_bytes: float) -> Tile:
    """Drops stages until shared memory holds them. Only wgmma and its successor keep a buffer for the last stage."""
    stage_bytes = tile.depth * (tile.tokens * x_bytes + tile.weight_rows * weight_bytes)
    buffers = int(gpu.shared_bytes // stage_bytes)
    return replace(tile, stages=min(tile.stages, buffers + (gpu.capability not in (90, 100))))
