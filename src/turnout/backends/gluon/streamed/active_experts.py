"""The list of experts that a few tokens have chosen. One small program routes them and makes it.

The list starts with its length, and ends in zeros. An entry packs, from the top: a local expert, the first of its
intermediate rows (8 bits), and a bit for each token that chose it (8 bits).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....routing import Gating, Routing
from ....weights import Experts
from ...common.launch import launch
from ...common.padding import padded, power_of_two
from ...common.pdl import pass_on, release_next
from ...common.routing import RoutingArgs, register_budget, route_tokens, routing_args
from ...common.sorting.bins import Source, bins_of, job_for
from ...common.sorting.primitives import count_bits
from ...common.strided import address
from ..inputs import contiguous

MOST_ROUTES = 64  # with tokens and slots padded to powers of two


class ActiveExperts(NamedTuple):
    entries: torch.Tensor
    bins: torch.Tensor  # [T, K]: each route's local expert; E if that is held elsewhere, E + 1 if there is none
    weights: torch.Tensor  # [T, K], contiguous


@triton.jit
def expert_of(entry: tl.tensor) -> tl.tensor:
    return entry >> 16


@triton.jit
def row_of(entry: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The token's intermediate row for this expert, and whether it has one."""
    earlier = count_bits(entry & (1 << token) - 1)
    return (entry >> 8 & 255) + earlier, (entry >> token & 1) != 0


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit(do_not_specialize=["T", "offset"])
def list_active_experts(
    gate: RoutingArgs,
    source: Source,
    entries: tl.tensor,
    bins_out: tl.tensor,
    T: tl.tensor,
    offset: tl.tensor,
    SIZES: tl.constexpr,
    ROUTER: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """It starts EARLY behind the router's product. Either way, all that came before is complete when it releases."""
    if EARLY:
        pass_on(PDL)
    else:
        release_next(PDL)
    K: tl.constexpr = SIZES.top_k
    ROUTES: tl.constexpr = TOKENS * padded(K)
    token, slot = tl.arange(0, TOKENS)[:, None], tl.arange(0, padded(K))[None, :]
    live = (token < T) & (slot < K)
    if ROUTER is not None:
        ids = route_tokens(gate, tl.arange(0, TOKENS), T, SIZES.total, ROUTER)
        ids = tl.gather(ids, slot + 0 * token, 1)
    else:
        ids = tl.load(address(source.ids, token, slot), live, 0)
    bins = bins_of(ids, live, source, offset, SIZES)
    tl.store(bins_out + token * K + slot, bins, live)

    bins, place = bins.reshape(ROUTES), tl.arange(0, ROUTES)
    same = bins[:, None] == bins[None, :]
    first = (bins < SIZES.local) & (tl.min(tl.where(same, place[None, :], ROUTES), 1) == place)
    tokens = tl.where(first, tl.reduce(tl.where(same, 1 << place[None, :] // padded(K), 0), 1, _either), 0)
    rows = count_bits(tokens)
    sums = tl.cumsum(rows << 8 | first.to(tl.int32), 0)  # of rows and of experts, in one scan
    listed = sums & 255
    entry = tl.where(first, bins << 16 | (sums >> 8) - rows << 8 | tokens, 0)
    tl.store(entries + 1 + tl.where(first, listed - 1, ROUTES - 1 - place + listed), entry)
    tl.store(entries + 0 * place, listed, place == ROUTES - 1)


def find_active(routing: Routing | Gating, experts: Experts, pdl: bool) -> ActiveExperts:
    gate, router, early = None, None, False
    if isinstance(routing, Gating):
        gate, router, early = routing_args(routing), routing.router, pdl and routing.logits.ndim == 3
        routing = Routing(gate.ids, gate.weights)
    ids, weights = routing.expert_ids, contiguous(routing.weights)
    tokens, top_k = ids.shape
    job = job_for(ids, experts.num_experts, experts.placement)
    rows = power_of_two(tokens)
    entries = ids.new_empty(1 + rows * power_of_two(top_k), dtype=torch.int32)
    bins = ids.new_empty((tokens, top_k), dtype=torch.int32)
    launch(
        list_active_experts,
        1,
        *(gate, job.source, entries, bins, tokens, job.offset, job.sizes, router, rows, pdl, early),
        num_warps=rows,
        maxnreg=register_budget(gate, rows),
        launch_pdl=early,
    )
    return ActiveExperts(entries, bins, weights)
