"""The order in which routes are worked on. A route is one (token, slot) pair, numbered token * K + slot."""

from dataclasses import dataclass

import torch

ELSEWHERE = -1  # the route's expert exists, and is not held here
INVALID = -2  # the route's id names no expert


@dataclass(frozen=True)
class Plan:
    """Routes sorted by expert, in route order within an expert. All tensors are int32 and contiguous.

    Attributes:
        offsets: [E + 1]. Local expert e owns the sorted rows from offsets[e] up to offsets[e + 1].
        routes: [T * K]. The route in each sorted row; undefined from offsets[E] on.
        rows: [T, K]. The sorted row of each route; -1 if its expert is held elsewhere, -2 if there is no such expert.
    """

    offsets: torch.Tensor
    routes: torch.Tensor
    rows: torch.Tensor


def most_tiles(rows: int, experts: int, tile_rows: int) -> int:
    """The most that sorted rows can take, which is when all experts but one have a single row."""
    busy = min(experts, rows)
    return busy + (rows - busy) // tile_rows


def padded_rows(rows: int, experts: int, tile_rows: int, whole_tiles: bool) -> int:
    """The most that sorted rows can take when each expert's are padded to whole tiles; itself rounded up, if asked."""
    size = rows + min(rows, experts) * (tile_rows - 1)
    return size + -size % tile_rows if whole_tiles else size
