"""The steps of training and LoRA; see `Steps`."""

from dataclasses import replace

import torch

from ...device import Gpu
from ...routing import Gating, Routing
from ...schedule import Plan
from .. import Activating, ActivationGradients, Layer, Matmul, Term
from . import activations
from .layer import add_up
from .matmul import Linear, busy_experts, grouped_mm, linear
from .routing import route
from .scores import SCORES


def project(matmul: Matmul, terms: tuple[Term, ...]) -> None:
    assert matmul.plan is not None
    grouped_mm(matmul)
    if terms:
        multiply(terms, matmul.plan, matmul.out, True, matmul.gpu)


def multiply(terms: tuple[Term, ...], plan: Plan, out: torch.Tensor, add: bool, gpu: Gpu | None) -> None:
    if not add:
        out.zero_()
    for expert, routes in busy_experts(plan.offsets.tolist(), plan.routes):
        total = out[routes].float()
        for rows, weight in terms:
            total += Linear(linear(weight, expert).matrix.T, None)(_gather(rows, routes, plan))
        out[routes] = total.to(out.dtype)


def wgrad(left: torch.Tensor, right: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
    out.zero_()
    for expert, routes in busy_experts(plan.offsets.tolist(), plan.routes):
        out[expert] = _gather(left, routes, plan).T @ _gather(right, routes, plan)


def activate(work: Activating, gradients: ActivationGradients | None, plan: Plan) -> None:
    dtype = torch.bfloat16 if work.round_to_bf16 else torch.float32
    gate, up = None if work.gate is None else work.gate.to(dtype).float(), work.up.to(dtype).float()
    weights = 1.0 if work.weights is None else work.weights.view(-1, 1)
    value = activations.activate(gate, up, work.activation)
    work.out.copy_(value * weights)
    if gradients is None:
        return
    upstream = gradients.out.float()
    gradients.weights.copy_((upstream * value).sum(1).view_as(plan.rows).where(plan.rows >= 0, 0))
    by_gate, by_up = activations.slopes(gate, up, work.activation)
    gradients.up.copy_(upstream * weights * by_up)
    if gradients.gate is not None:
        gradients.gate.copy_(upstream * weights * by_gate)


def combine(parts: torch.Tensor, plan: Plan, routing: Routing, layer: Layer) -> None:
    results = parts.float()
    if layer.experts.weight_on == "output":
        results = results * routing.weights.reshape(-1, 1)
    add_up(results.where(plan.rows.view(-1, 1) >= 0, 0), plan, routing, layer)


def sum_by_token(parts: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
    out.copy_(parts.unflatten(0, plan.rows.shape).float().where(plan.rows[..., None] >= 0, 0).sum(1))


def split(exact: torch.Tensor, rounded: torch.Tensor, rest: torch.Tensor) -> None:
    rest.copy_(exact - rounded.copy_(exact))


def route_gradient(gating: Gating, upstream: torch.Tensor, out: torch.Tensor, scale_out: torch.Tensor | None) -> None:
    assert gating.expert_ids is not None
    router, logits = gating.router, gating.logits.float()
    exists, picks = gating.expert_ids >= 0, gating.expert_ids.clamp(min=0).long()

    def spread(values: torch.Tensor) -> torch.Tensor:
        """A slot at a time, as a token may name an expert twice and the order of the sum must be fixed."""
        total = torch.zeros_like(logits)
        for pick, value in zip(picks.split(1, 1), values.where(exists, 0).split(1, 1), strict=True):
            total.scatter_add_(1, pick, value)
        return total

    score, chosen = SCORES[router.score], logits.gather(1, picks)
    plain = Gating(logits, replace(router, scale=1.0), expert_ids=gating.expert_ids)
    weights, growth = route(plain, None).weights, score.growth(chosen)

    pulls = (upstream * router.scale * weights).where(exists, 0)  # the gradient of each log(weight)
    if scale_out is not None:
        scale_out.copy_(spread(pulls))
    if gating.expert_scale is not None:
        pulls = (pulls * gating.expert_scale[picks]).where(exists, 0)
    total = pulls.sum(1, keepdim=True)
    if router.renormalize:
        out.copy_(spread((pulls - weights * total) * growth))
    else:
        out.copy_(spread(pulls * growth) - (logits.softmax(1) * total if router.score == "softmax" else 0))


def _gather(rows: torch.Tensor, routes: torch.Tensor, plan: Plan) -> torch.Tensor:
    return rows[routes // (plan.rows.numel() // len(rows))].float()
