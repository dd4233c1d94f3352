"""A stable sort of routes by expert, which needs neither global atomics nor cleared memory.

A sort releases the next kernel only once whatever came before the sort is complete, so that kernel may run beside it.
"""

import torch

from ....device import Gpu
from ....routing import Gating, Routing
from ....schedule import Plan
from ....weights import Placement
from ..padding import power_of_two, whole_warps
from ..pdl import chained
from ..routing import route, routing_args
from .bins import job_for
from .counting import BLOCKS, sort_many
from .few import sort_few

_FEW_ROUTES = (512, 2048)  # the tiles of the one-launch sort
_FUSED_SCORES = 2048  # the most that it also routes: each of its programs does them all


def plan(
    expert_ids: torch.Tensor,
    num_experts: int,
    placement: Placement | None,
    gpu: Gpu | None,
    zero: torch.Tensor | None = None,
) -> Plan:
    """`num_experts` are held here. `zero`, contiguous int32, is cleared in passing."""
    job, pdl = job_for(expert_ids, num_experts, placement), chained(gpu)
    for tile in _FEW_ROUTES:
        if expert_ids.numel() <= tile:
            return sort_few(job, zero, tile, min(16, tile // 64), pdl)
    return sort_many(job, zero, pdl)


def route_and_plan(
    routing: Routing | Gating,
    num_experts: int,
    placement: Placement | None,
    gpu: Gpu | None,
    zero: torch.Tensor | None = None,
) -> tuple[Routing, Plan]:
    """At most three launches. A `Routing` comes back as it is."""
    if isinstance(routing, Routing):
        return routing, plan(routing.expert_ids, num_experts, placement, gpu, zero)
    router, (tokens, *_, experts), pdl = routing.router, routing.logits.shape, chained(gpu)
    warps = max(4, power_of_two(min(tokens, 64)))  # one for each token; 64 are too many already
    tile = warps * whole_warps(router.top_k)
    if tile > 1024 or warps * whole_warps(experts, router.num_groups) > _FUSED_SCORES:
        chosen = route(routing, gpu)
        return chosen, plan(chosen.expert_ids, num_experts, placement, gpu, zero)
    gate = routing_args(routing)
    job = job_for(gate.ids, num_experts, placement)._replace(gate=gate, router=router)
    return Routing(gate.ids, gate.weights), sort_few(job, zero, tile, warps, pdl)


def counts_bytes(routes: int, num_experts: int) -> int:
    """At least the size of a plan's offsets, and of the counts that it is made from."""
    return 4 * whole_warps(num_experts) * (2 if routes <= _FEW_ROUTES[-1] else 2 + BLOCKS.value)
