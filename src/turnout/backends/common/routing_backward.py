"""From the gradient of each token's route weights to that of its logits. A warp takes a token."""

import torch
import triton
import triton.language as tl

from ...routing import Gating
from .launch import launch
from .padding import whole_warps
from .scores import score_and_growth
from .strided import Strided, address, strided


@triton.jit(do_not_specialize=["token_stride", "expert_stride"])
def route_backward(
    logits: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    ids: tl.tensor,
    expert_scale: Strided | None,
    upstream: tl.tensor,
    out: tl.tensor,
    scale_out: tl.tensor | None,
    E: tl.constexpr,
    SLOTS: tl.constexpr,
    ROUTER: tl.constexpr,
) -> None:
    """Works on a row of all the experts, with a count of how often each was chosen: given ids may repeat."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    count, pull = tl.zeros([SLOTS], tl.float32), tl.zeros([SLOTS], tl.float32)
    for slot in range(ROUTER.top_k):
        hit = expert == tl.load(ids + token * ROUTER.top_k + slot)
        count += hit.to(tl.float32)
        pull += tl.where(hit, tl.load(upstream + token * ROUTER.top_k + slot), 0.0)
    chosen = count > 0
    row = tl.load(logits + token * token_stride + expert.to(tl.int64) * expert_stride, expert < E, -float("inf"))
    row = row.to(tl.float32)

    counted = chosen if ROUTER.renormalize else expert < E
    score, growth = score_and_growth(row, tl.max(tl.where(counted, row, -float("inf"))), tl.constexpr(ROUTER.score))

    share = None  # of each expert in the sum that the scores are divided by
    if ROUTER.renormalize:
        score = tl.where(chosen, score, 0.0)
        score /= tl.sum(count * score) + 1e-20
        share = count * score
    elif ROUTER.score == "softmax":
        score /= tl.sum(score)
        share = score

    pull = tl.where(chosen, pull * ROUTER.scale * score, 0.0)  # now the gradient of log(weight)
    if scale_out is not None:
        tl.store(scale_out + token * E + expert, pull, expert < E)
    if expert_scale is not None:
        pull *= tl.load(address(expert_scale, token, expert), chosen, 0.0).to(tl.float32)
    if share is not None:
        pull -= share * tl.sum(pull)
    if ROUTER.score != "softmax":
        pull = tl.where(chosen, pull * growth, 0.0)
    tl.store(out + token * E + expert, pull, expert < E)


def route_gradient(gating: Gating, upstream: torch.Tensor, out: torch.Tensor, scale_out: torch.Tensor | None) -> None:
    logits, router, _, ids, scale, _ = gating
    tokens, experts = logits.shape
    given = logits, *logits.stride(), ids, None if scale is None else strided(scale), upstream
    launch(route_backward, tokens, *given, out, scale_out, experts, whole_warps(experts), router, num_warps=1)
