"""`routing` in PyTorch operations: the forward pass on a CPU, and the gradient everywhere."""

import torch
import torch.nn.functional as F

from ...backends.torch import plan, route
from ...routing import Gating, Router
from ...schedule import most_tiles
from .records import TILE_SIZES, Request, Tables


def weigh(logits: torch.Tensor, ids: torch.Tensor, softmax_first: bool) -> torch.Tensor:
    """fp32 [T, K]. An id of -1 weighs 0, and a row of them passes on no gradient, whatever its logits hold."""
    valid = ids >= 0
    live = valid.any(1, keepdim=True)
    logits, picks = logits.float().where(live, 0), ids.long().clamp(min=0)
    if softmax_first:
        return logits.softmax(1).gather(1, picks).where(valid, 0)
    return logits.gather(1, picks).where(valid | ~live, -torch.inf).softmax(1).where(valid, 0)


def _pick(logits: torch.Tensor, request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, total = logits.shape
    if request.given_ids is None:
        keys = logits.float().softmax(1).to(logits.dtype) if request.softmax_first else logits
        ids = route(Gating(keys, Router(request.top_k)), None).expert_ids.sort(1).values
    else:
        ids = request.given_ids.long()
    live_rows = tokens if request.live_rows is None else request.live_rows
    live = torch.arange(tokens, device=logits.device)[:, None] < live_rows
    ids = ids.where(live & (ids >= 0) & (ids < total), -1).int()
    weights = weigh(logits, ids, request.softmax_first).to(logits.dtype)
    if request.kept_experts < total:
        ids = ids.where(ids < request.kept_experts, -1)
        kept_first = (ids < 0).int().argsort(dim=1, stable=True)
        ids, weights = ids.gather(1, kept_first), weights.gather(1, kept_first)
    return ids, weights


def tabulate(logits: torch.Tensor, request: Request) -> Tables:
    ids, weights = _pick(logits, request)
    experts, device = request.kept_experts, logits.device
    order = plan(ids, experts, None, None)
    routes = order.routes.where(torch.arange(ids.numel(), device=device) < order.offsets[-1], -1)
    totals = order.offsets.diff()

    sizes = torch.tensor(TILE_SIZES, device=device)[:, None]
    tile_offsets = F.pad(((totals + sizes - 1) // sizes).cumsum(1), (1, 0))
    tile = torch.arange(most_tiles(ids.numel(), experts, TILE_SIZES[0]), device=device).repeat(len(TILE_SIZES), 1)
    owner = torch.searchsorted(tile_offsets, tile, right=True) - 1
    tile_map = (((tile - tile_offsets.gather(1, owner)) << 16) + owner).where(owner < experts, -1)

    sorted_weights = weights.flatten()[routes].where(routes >= 0, 0)
    rows = order.rows.flatten().clamp(min=-1)
    return Tables(sorted_weights, ids, routes, rows, totals, order.offsets, tile_offsets.int(), tile_map.int())
