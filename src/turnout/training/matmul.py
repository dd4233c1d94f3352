"""`grouped_mm` with LoRA, and its gradients."""

import torch

from .. import dispatch
from ..calls import MatmulCall, PlanCall
from ..device import Gpu
from ..schedule import ELSEWHERE, Plan
from .products import Gradients, Projection, Routes, working_dtype, working_input


def grouped_mm(call: MatmulCall, gpu: Gpu | None) -> torch.Tensor:
    out = dispatch.grouped_mm(call, gpu)
    if call.weight.lora is not None and len(out) > 0:
        projection = Projection(call.weight, _routes(call, gpu), working_dtype(call))
        projection.expand_into(out, _weighted(projection.shrink(working_input(call)), call))
    return out


def matmul_gradients(call: MatmulCall, upstream: torch.Tensor, found: Gradients, gpu: Gpu | None) -> None:
    x, routes = working_input(call), _routes(call, gpu)
    projection = Projection(call.weight, routes, x.dtype)
    if call.route_weights in found:
        found[call.route_weights] = routes.held(projection(x, torch.float32).mul_(upstream).sum(1))
    elif call.weight.lora is not None:
        projection.low = projection.shrink(x)
    terms = projection.terms(_weighted(upstream, call).to(x.dtype).contiguous())
    if x in found:
        parts = routes.input_gradient(*terms)
        found[x] = parts if len(parts) == len(x) else parts.unflatten(0, (len(x), -1)).sum(1)
    projection.find_gradients(x, terms, found)


def _weighted(rows: torch.Tensor, call: MatmulCall) -> torch.Tensor:
    if call.route_weights is None:
        return rows
    return torch.mul(rows, call.route_weights.reshape(-1, 1), out=rows.new_empty(rows.shape))


def _routes(call: MatmulCall, gpu: Gpu | None) -> Routes:
    plan = call.routes
    if isinstance(plan, torch.Tensor):
        plan = dispatch.plan(PlanCall(plan, call.weight.shape[0], None, call.backend), gpu)
    elif plan is None:
        assert call.ends is not None
        offsets = torch.nn.functional.pad(call.ends.clamp(0, len(call.x)), (1, 0))
        rows = torch.arange(len(call.x), dtype=torch.int32, device=call.x.device)
        plan = Plan(offsets, rows, rows.where(rows < offsets[-1], ELSEWHERE)[:, None])
    return Routes(plan, call.backend, gpu)
