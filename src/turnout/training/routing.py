"""The gradients of the router's product, and of `route`: through the chosen experts' weights, and not the choice."""

import torch

from ..device import Gpu
from ..dispatch import execute
from ..dispatch.calls import LogitsCall, RouteCall
from .projection import Gradients, Target


def logits_gradients(call: LogitsCall, upstream: torch.Tensor, found: Gradients, gpu: Gpu | None) -> None:
    """In fp32."""
    x, (weight, bias, shared_gate) = call.x, call.projection
    if shared_gate is not None:
        scale = execute.logits(call, gpu)
        weight, upstream = shared_gate, (upstream * scale * (1 - scale))[:, None]
    assert weight is not None
    if x in found:
        found[x] = upstream @ weight.float().reshape(-1, x.shape[1])
    if weight in found:
        found[weight] = upstream.T @ x.float()
    if bias in found:
        found[bias] = upstream.sum(0)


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
