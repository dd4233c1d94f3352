"""How evenly a router spreads its tokens: the counts, the auxiliary losses, and counting for the choice bias."""

from typing import Any, NamedTuple

import torch

from ..backends.torch.scores import SCORES
from ..routing import Router


class RouterStats(NamedTuple):
    """Of one call on this rank, with its tokens flattened to T. The last three leave out what a mask does.

    Attributes:
        logits: fp32 [T, E].
        expert_ids: int32 [T, K].
        counts: int64 [E], each expert's routes.
        balance_loss: E times the sum, over experts, of the share of the routes times the mean share of the score.
            It is 1 when either is even.
        z_loss: the mean, over tokens, of the squared logsumexp of the logits.
    """

    logits: torch.Tensor
    expert_ids: torch.Tensor
    counts: torch.Tensor
    balance_loss: torch.Tensor
    z_loss: torch.Tensor


def router_stats(logits: torch.Tensor, ids: torch.Tensor, router: Router, mask: torch.Tensor | None) -> RouterStats:
    tokens, experts = logits.shape
    kept = logits.new_ones(tokens, 1, dtype=torch.bool) if mask is None else mask.reshape(-1, 1)
    clean, size = logits.where(kept, 0), kept.sum().clamp(min=1)  # padding may be NaN
    scores = SCORES[router.score].log(clean).softmax(1).where(kept, 0).sum(0) / size
    counts = count_routes(ids, experts, mask)
    balance_loss = experts * (scores * counts).sum() / counts.sum().clamp(min=1)
    z_loss = clean.logsumexp(1, keepdim=True).square().where(kept, 0).sum() / size
    return RouterStats(logits, ids, counts, balance_loss, z_loss)


def count_routes(ids: torch.Tensor, experts: int, mask: torch.Tensor | None) -> torch.Tensor:
    """`bincount` would wait for the device."""
    counted = (ids >= 0 if mask is None else (ids >= 0) & mask.reshape(-1, 1)).flatten().long()
    return counted.new_zeros(experts).scatter_add(0, ids.flatten().clamp(min=0).long(), counted)


def tallied(weights: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor | None, tally: torch.Tensor) -> torch.Tensor:
    """The route weights, whose backward pass adds each expert's count to `tally.grad`.

    A forward pass may be repeated, or never be trained on. A backward pass comes once for each token that is.
    """
    return _Tallied.apply(weights, tally.to(ids.device), count_routes(ids, len(tally), mask).to(tally.dtype))


class _Tallied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: torch.Tensor, tally: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(counts)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        return gradient, ctx.saved_tensors[0], None
