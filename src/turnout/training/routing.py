"""The gradients of `route`. They flow through the weights of the chosen experts, and not through the choice."""

import torch

from ..device import Gpu
from ..dispatch import execute
from ..dispatch.calls import RouteCall
from .projection import Gradients, Target


def route_gradients(
    call: RouteCall, ids: torch.Tensor | None, upstream: torch.Tensor, found: Gradients, gpu: Gpu | None
) -> None:
    """Without `ids` the choice is made again."""
    gating = call.gating._replace(expert_ids=execute.route(call, gpu).expert_ids if ids is None else ids)
    logits, scale = gating.logits, gating.expert_scale
    out = logits.new_empty(logits.shape)
    shares = logits.new_empty(logits.shape, dtype=torch.float32) if scale in found else None
    target = Target(call.backend, gpu)
    target.replay(target.steps.route_gradient, gating, upstream.float().contiguous(), out, shares)
    found[logits] = out
    if shares is not None:
        found[scale] = shares.sum(0)
