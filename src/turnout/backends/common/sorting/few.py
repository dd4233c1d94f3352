"""A few routes are sorted in one launch: every program sees them all, and a route's row is the number before it."""

import torch
import triton
import triton.language as tl

from ....schedule import Plan
from ..launch import launch
from ..padding import width
from ..pdl import pass_on
from ..routing import RoutingArgs, register_budget, route_tokens
from .bins import Job, Sorted, Source, allocate, bins_of, load_bins, store_rows
from .primitives import count_positive, fill

_QUERIES = 32  # rows or offsets that each program finds


@triton.jit(do_not_specialize=["T", "offset", "zeros"])
def sort_few_routes(
    gate: RoutingArgs | None,
    source: Source,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    out: Sorted,
    zeros: tl.tensor,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A query asks how many routes precede a key. There is one for each route, and then one for each offset."""
    pass_on(PDL)
    K: tl.constexpr = SIZES.top_k
    query = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    if ROUTER is not None:
        token, slot = tl.arange(0, TILE // width(K)), tl.arange(0, width(K))[None, :]
        ids = route_tokens(gate, token, T, SIZES.total, ROUTER)  # every program stores the same ids and weights
        bins = bins_of(ids, (token[:, None] < T) & (slot < K), source, offset, SIZES).reshape(TILE)
        place = query // K * width(K) + query % K
    else:
        bins = load_bins(source, tl.arange(0, TILE), T * K, offset, SIZES)
        place = query
    keys = bins * TILE + tl.arange(0, TILE)
    expert = query - T * K
    key = tl.where(expert < 0, tl.gather(keys, tl.minimum(place, TILE - 1), 0), expert * TILE)
    preceding = count_positive(key.to(tl.float32)[None, :] - keys.to(tl.float32)[:, None])
    store_rows(out, query, preceding, key // TILE, expert < 0, SIZES.local)
    tl.store(out.offsets + expert, preceding, (expert >= 0) & (expert <= SIZES.local))
    if out.zero is not None:
        fill(out.zero, zeros, 0, 512)


def sort_few(job: Job, zero: torch.Tensor | None, tile: int, warps: int, pdl: bool) -> Plan:
    out, zeros = allocate(job, zero)
    programs = (job.tokens * job.sizes.top_k + job.sizes.local) // _QUERIES + 1
    args = (*job, out, zeros, tile, _QUERIES, pdl)
    launch(sort_few_routes, programs, *args, num_warps=warps, maxnreg=register_budget(job.gate, warps), launch_pdl=pdl)
    return Plan(out.offsets, out.routes, out.rows)
