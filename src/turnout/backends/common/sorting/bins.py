"""What both sorts read and write.

Each route falls in a bin: its local expert, then one bin for experts held elsewhere and one for invalid ids.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....routing import Router
from ....schedule import ELSEWHERE
from ....weights import Placement
from ..routing import RoutingArgs
from ..strided import Strided, address, strided

_ELSEWHERE = tl.constexpr(ELSEWHERE)  # and INVALID is one less


class Source(NamedTuple):
    ids: Strided
    expert_map: Strided | None


@dataclass(frozen=True)
class Sizes:
    top_k: int
    local: int  # experts held here
    total: int  # ids from here on are invalid


class Job(NamedTuple):
    """The leading arguments of the one-launch sort. With a gate and a router, it computes the ids too."""

    gate: RoutingArgs | None
    source: Source
    tokens: int
    offset: int
    sizes: Sizes
    router: Router | None


class Sorted(NamedTuple):
    """A `Plan` as a kernel takes it, and a tensor to clear in passing."""

    offsets: torch.Tensor
    routes: torch.Tensor
    rows: torch.Tensor
    zero: torch.Tensor | None


@triton.jit
def bins_of(ids: tl.tensor, live: tl.tensor, source: Source, offset: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    valid = live & (ids >= 0) & (ids < SIZES.total)
    local = ids.to(tl.int32) - offset
    if source.expert_map is not None:
        local = tl.load(source.expert_map.data + ids.to(tl.int64) * source.expert_map.column_stride, valid, -1)
    here = (local >= 0) & (local < SIZES.local)
    return tl.where(valid, tl.where(here, local.to(tl.int32), SIZES.local), SIZES.local + 1)


@triton.jit
def load_bins(source: Source, route: tl.tensor, end: tl.tensor, offset: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Routes from `end` on count as invalid."""
    ids = tl.load(address(source.ids, route // SIZES.top_k, route % SIZES.top_k), route < end, 0)
    return bins_of(ids, route < end, source, offset, SIZES)


@triton.jit
def store_rows(
    out: Sorted, route: tl.tensor, row: tl.tensor, bins: tl.tensor, live: tl.tensor, E: tl.constexpr
) -> None:
    tl.store(out.rows + route, tl.where(bins < E, row, _ELSEWHERE + E - bins), live)
    tl.store(out.routes + row, route, live & (bins < E))


def job_for(ids: torch.Tensor, num_experts: int, placement: Placement | None) -> Job:
    total, offset, expert_map = num_experts, 0, None
    if placement is not None:
        total, offset = placement.total or num_experts, placement.offset
        expert_map = None if placement.map is None else strided(placement.map)
    tokens, top_k = ids.shape
    return Job(None, Source(strided(ids), expert_map), tokens, offset, Sizes(top_k, num_experts, total), None)


def allocate(job: Job, zero: torch.Tensor | None) -> tuple[Sorted, int]:
    rows = job.source.ids.data.new_empty((job.tokens, job.sizes.top_k), dtype=torch.int32)
    out = Sorted(rows.new_empty(job.sizes.local + 1), rows.new_empty(rows.numel()), rows, zero)
    return out, 0 if zero is None else zero.numel()
