"""Scores, the choice of experts, and their weights."""

import torch

from ...device import Gpu
from ...routing import Gating, Router, Routing
from .scores import SCORES


def route(gating: Gating, gpu: Gpu | None) -> Routing:
    router, logits = gating.router, gating.logits.float().contiguous()
    scores = SCORES[router.score].value(logits)
    ids = _choose(gating, logits, scores) if gating.expert_ids is None else gating.expert_ids.long()

    missing = (ids < 0) | (ids >= logits.shape[1])
    picks = ids.masked_fill(missing, 0)
    if router.renormalize and router.score == "softmax":  # over the picks alone, which cannot all underflow
        weights = logits.gather(1, picks).masked_fill(missing, -torch.inf).softmax(1)
    else:
        weights = scores.gather(1, picks).masked_fill(missing, 0)
        if router.renormalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= router.scale
    if gating.expert_scale is not None:
        weights *= gating.expert_scale[picks]
    return Routing(ids.masked_fill(missing, -1).int().contiguous(), weights.masked_fill(missing, 0).contiguous())


def route_by_token(gating: Gating, gpu: Gpu | None) -> Routing:
    """PyTorch's vector code and its scalar tail round differently, so a score depends on its place in the batch."""
    given = [None] * len(gating.logits) if gating.expert_ids is None else gating.expert_ids.split(1)
    tokens = zip(gating.logits.split(1), given, strict=True)
    each = [route(gating._replace(logits=logits, expert_ids=ids), gpu) for logits, ids in tokens]
    return Routing(torch.cat([one.expert_ids for one in each]), torch.cat([one.weights for one in each]))


def _choose(gating: Gating, logits: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    router = gating.router
    if gating.choice_bias is not None:
        scores = scores + gating.choice_bias
    elif router.num_groups == 1:
        scores = logits
    ranks = _ranks(scores)
    if router.num_groups > 1:
        ranks = ranks.where(_in_best_groups(scores, router), torch.iinfo(ranks.dtype).min)
    return _top(ranks, router.top_k)


def _in_best_groups(scores: torch.Tensor, router: Router) -> torch.Tensor:
    groups = scores.unflatten(1, (router.num_groups, -1))
    worth = groups.gather(2, _top(_ranks(groups), 2 if router.group_score == "top2" else 1)).sum(2)
    kept = torch.zeros_like(worth, dtype=torch.bool).scatter_(1, _top(_ranks(worth), router.top_groups), True)
    return kept.repeat_interleave(groups.shape[2], 1)


def _ranks(values: torch.Tensor) -> torch.Tensor:
    """Integers in the order of fp32 `values`, with NaN below -inf and room for one more rank below that."""
    magnitudes = values.abs().view(torch.int32)
    return magnitudes.where(values >= 0, -magnitudes).masked_fill(values.isnan(), torch.iinfo(torch.int32).min + 1)


def _top(ranks: torch.Tensor, count: int) -> torch.Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)[..., :count]  # topk leaves ties open
