"""What `routing` returns, under the names that `matmul_ogs` reads."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...schedule import most_tiles

TILE_SIZES = (16, 32, 64, 128)


@dataclass
class GatherIndx:
    """`src_indx` is the route in each sorted row, and `dst_indx` the sorted row of each route. -1 means none."""

    src_indx: torch.Tensor
    dst_indx: torch.Tensor


@dataclass
class ScatterIndx:
    """The two tensors of `GatherIndx`, the other way round."""

    src_indx: torch.Tensor
    dst_indx: torch.Tensor


@dataclass
class ExptData:
    """Where each expert's rows lie. The two dicts have the keys 16, 32, 64 and 128: the rows in a tile."""

    hist: torch.Tensor  # [E] routes per expert
    token_offs_raw: torch.Tensor  # [E + 1] first rows
    token_offs_pad: dict[int, torch.Tensor]  # [E + 1] first tiles
    block_pid_map: dict[int, torch.Tensor]  # for each tile, (its number within its expert << 16) + expert, or -1


@dataclass
class RoutingData:
    """`gate_scal` holds the route weights in sorted order, in the dtype of the logits."""

    gate_scal: torch.Tensor
    expt_hist: torch.Tensor
    n_expts_tot: int
    n_expts_act: int
    expt_data: ExptData | None = None
    expected_tokens_per_expt: int | None = None

    def n_blocks(self, n_rows: int, block_m: int) -> int:
        """The most tiles of `block_m` rows that `n_rows` routes can need."""
        return most_tiles(n_rows, self.n_expts_tot, block_m)


class Request(NamedTuple):
    """The checked arguments of `routing`, but for the logits."""

    top_k: int
    softmax_first: bool
    given_ids: torch.Tensor | None
    kept_experts: int
    live_rows: int | torch.Tensor | None


class Tables(NamedTuple):
    """Every tensor of the result. Both implementations return this."""

    sorted_weights: torch.Tensor
    ids: torch.Tensor  # [T, K], -1 where a route is dropped
    routes: torch.Tensor
    rows: torch.Tensor
    totals: torch.Tensor
    offsets: torch.Tensor
    tile_offsets: torch.Tensor  # [4, E + 1]
    tile_map: torch.Tensor  # [4, tiles]
