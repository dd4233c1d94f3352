"""The stable sort of routes by expert."""

import torch

from ...device import Gpu
from ...schedule import ELSEWHERE, INVALID, Plan
from ...weights import Placement


def plan(expert_ids: torch.Tensor, num_experts: int, placement: Placement | None, gpu: Gpu | None) -> Plan:
    ids = expert_ids.long().flatten()
    exists = (ids >= 0) & (ids < ((placement and placement.total) or num_experts))
    if placement is not None:
        ids = ids - placement.offset if placement.map is None else placement.map[ids.where(exists, 0)].long()
    here = exists & (ids >= 0) & (ids < num_experts)

    keys, routes = ids.where(here, num_experts).sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(num_experts + 1, device=ids.device))
    rows = routes.argsort().where(here, ELSEWHERE).where(exists, INVALID)
    return Plan(offsets.int(), routes.int(), rows.int().view(expert_ids.shape))
