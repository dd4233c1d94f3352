"""Formulas for `FlopCounterMode`. They count the products that plain PyTorch would run, and no recomputation."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from .. import ops
from ..dispatch import execute
from ..dispatch.calls import (
    LayerCall,
    LogitsCall,
    MatmulCall,
    PlanCall,
    RouteCall,
    inputs,
    projection_of,
    result_shape,
    with_logits,
)
from ..routing import Gating, RouterWeights, top_k_of
from ..schedule import Plan
from ..tracing import have_addresses
from ..weights import Experts, Weight, projections

_COUNTER = "torch.utils.flop_counter"

Wants = Callable[[torch.Tensor | None], bool] | None  # in the backward pass, whether a tensor gets a gradient


def _forward(*leaves: Any, out_val: Any) -> int:
    return _flops(ops.unflatten(*leaves), None)


def _backward(tensors: list[torch.Tensor], *others: Any, out_val: Any) -> int:
    wanted = {id(tensors[index]) for index in others[3]}
    return _flops(ops.unflatten(tensors, *others[:3]), lambda tensor: id(tensor) in wanted)


def _flops(call: Any, wants: Wants) -> int:
    if isinstance(call, MatmulCall):
        return _rows(call) * _of_projection(call.weight, wants, wants is not None and wants(call.x))
    if isinstance(call, LogitsCall):
        return _of_router(call.x, call.projection, wants)
    if not isinstance(call, LayerCall):
        return 0
    routing, experts = call.routing, call.experts
    scores = (routing.logits, routing.expert_scale) if isinstance(routing, Gating) else (routing.weights,)
    total = _routes(call) * _of_experts(experts, wants, call.x, scores)
    if experts.shared is not None:
        total += call.x.shape[0] * _of_experts(experts.shared, wants, call.x, (call.shared_scale,))
    if (weights := projection_of(call)) is not None:  # never in a call that is trained
        total += _of_router(call.x, weights, None)
    return total


def _of_router(x: torch.Tensor, weights: RouterWeights, wants: Wants) -> int:
    """PyTorch does not count a product with a vector, as the shared gate's is."""
    matrix = weights.weight
    return 0 if matrix is None else 2 * x.shape[0] * matrix.numel() * (1 if wants is None else wants(x) + wants(matrix))


def _of_experts(experts: Experts, wants: Wants, x: torch.Tensor, scores: tuple[torch.Tensor | None, ...]) -> int:
    """For one route."""
    *first, down = projections(experts)
    to_input = [x, *(scores if experts.weight_on == "input" else ())]
    to_intermediate = [x, *(scores if experts.weight_on != "output" else ())]
    to_intermediate += [tensor for weight in first for tensor in weight.tensors().values()]
    before, between = (wants is not None and any(map(wants, each)) for each in (to_input, to_intermediate))
    return sum(_of_projection(weight, wants, before) for weight in first) + _of_projection(down, wants, between)


def _of_projection(weight: Weight, wants: Wants, to_input: bool) -> int:
    """For one row. A product is one multiplication forwards, and backwards one for each factor with a gradient."""

    def product(matrix: torch.Tensor, shape: Any, to_rows: bool) -> int:
        return 2 * shape[1] * shape[2] * (1 if wants is None else to_rows + wants(matrix))

    total = product(weight.data, weight.shape, to_input)
    if (lora := weight.lora) is not None:
        to_low = to_input or (wants is not None and wants(lora.a))
        total += product(lora.a, lora.a.shape, to_input) + product(lora.b, lora.b.shape, to_low)
    return total


def _routes(call: LayerCall) -> int:
    """Those whose expert is here. Without values to read, the load is taken to be even."""
    experts = call.experts
    if not have_addresses(inputs(call)):
        return call.x.shape[0] * top_k_of(call.routing) * experts.num_experts // experts.total_experts
    routing = with_logits(call._replace(backend="torch"), lambda step: execute.logits(step, None)).routing
    if isinstance(routing, Gating):
        routing = execute.route(RouteCall(routing, "torch"), None)
    return _planned(PlanCall(routing.expert_ids, experts.num_experts, experts.placement, "torch"))


def _rows(call: MatmulCall) -> int:
    rows = result_shape(call)[0]
    if not have_addresses(inputs(call)):
        return rows
    if isinstance(call.routes, torch.Tensor):
        return _planned(PlanCall(call.routes, call.weight.shape[0], None, "torch"))
    ends: Any = call.routes.offsets if isinstance(call.routes, Plan) else call.ends
    return int(ends[-1].clamp(0, rows))


def _planned(call: PlanCall) -> int:
    return int(execute.plan(call, None).offsets[-1])


def _register(counter: ModuleType) -> None:
    known = torch.ops.turnout
    forward = [known.layer, known.layer_keeping, known.grouped_mm, known.logits]
    counter.register_flop_formula(forward, get_raw=True)(_forward)
    counter.register_flop_formula(known.gradients, get_raw=True)(_backward)


def _run_and_register(run: Callable[[ModuleType], None], counter: ModuleType) -> None:
    run(counter)
    _register(counter)


class _CounterFinder:
    """Waits for someone else to import the counter, which imports Triton. A counter copies the formulas when built."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            spec.loader.exec_module = partial(_run_and_register, spec.loader.exec_module)
        return spec


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _CounterFinder())
