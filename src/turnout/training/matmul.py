"""`grouped_mm` with LoRA, and its gradients."""

import torch

from ..device import Gpu
from ..dispatch import execute
from ..dispatch.calls import MatmulCall, PlanCall, working_dtype
from ..schedule import ELSEWHERE, Plan
from .projection import (
    Gradients,
    PlannedOps,
    Projection,
    Target,
    held,
    note_bias_gradient,
    note_gradients,
    padded_lora,
    wanted_of,
    working_input,
)


def grouped_mm(call: MatmulCall, gpu: Gpu | None) -> torch.Tensor:
    out = execute.grouped_mm(call, gpu)
    if call.weight.lora is not None and len(out) > 0:
        projection, replay = _projection(call, gpu), Target(call.backend, gpu).replay
        low = replay(Projection.shrink, projection, working_input(call))
        replay(PlannedOps.multiply_into, projection.routes, out, projection.expansion(_weighted(low, call)))
    return out


def matmul_gradients(call: MatmulCall, upstream: torch.Tensor, found: Gradients, gpu: Gpu | None) -> None:
    x, projection, replay = working_input(call), _projection(call, gpu), Target(call.backend, gpu).replay
    routes, low = projection.routes, None
    if call.route_weights in found:
        result, low = replay(Projection.forward, projection, x, torch.float32)
        found[call.route_weights] = held(result.mul_(upstream).sum(1), routes.plan)
        del result
    elif call.weight.lora is not None:
        low = replay(Projection.shrink, projection, x)
    upstream = _weighted(upstream, call).to(x.dtype).contiguous()
    of_low = replay(Projection.low_gradient, projection, upstream)
    if x in found:
        parts = replay(PlannedOps.multiply, routes, *projection.terms(upstream, of_low))
        found[x] = parts if len(parts) == len(x) else replay(PlannedOps.sum_by_token, routes, parts)
        del parts
    gradients = replay(Projection.gradients, projection, wanted_of(call.weight, found), x, low, upstream, of_low)
    note_gradients(call.weight, gradients, found)
    note_bias_gradient(call.weight, routes, upstream, found)


def _weighted(rows: torch.Tensor, call: MatmulCall) -> torch.Tensor:
    if call.route_weights is None:
        return rows
    return torch.mul(rows, call.route_weights.reshape(-1, 1), out=rows.new_empty(rows.shape))


def _projection(call: MatmulCall, gpu: Gpu | None) -> Projection:
    plan = call.routes
    if isinstance(plan, torch.Tensor):
        plan = execute.plan(PlanCall(plan, call.weight.shape[0], None, call.backend), gpu)
    elif plan is None:
        assert call.ends is not None
        offsets = torch.nn.functional.pad(call.ends.clamp(0, len(call.x)), (1, 0))
        rows = torch.arange(len(call.x), dtype=torch.int32, device=call.x.device)
        plan = Plan(offsets, rows, rows.where(rows < offsets[-1], ELSEWHERE)[:, None])
    return Projection(
        call.weight, padded_lora(call.weight, working_dtype(call)), PlannedOps(plan, Target(call.backend, gpu))
    )
