"""A call that is to be looked at rather than run: checked as usual, then moved to meta tensors of any token count."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import functional
from ..dispatch import autocast, checks
from ..dispatch.calls import Call, LayerCall, LogitsCall, MatmulCall, PlanCall, RouteCall, inputs, without_idle_shared
from ..errors import bad_value
from ..routing import Gating, RouterWeights, Routing
from ..schedule import Plan
from ..stale import check_records
from ..strides import last_offset
from ..weights import as_weight, in_stored_order

_OPERATIONS: dict[Callable[..., Any], tuple[Any, Callable[[Any], None]]] = {
    functional.moe: (LayerCall, checks.check_layer),
    functional.moe_block: (LayerCall, checks.check_layer),
    functional.apply_experts: (LayerCall, checks.check_layer),
    functional.grouped_experts: (LayerCall, checks.check_layer),
    functional.grouped_mm: (MatmulCall, checks.check_matmul),
    functional.router_logits: (LogitsCall, checks.check_logits),
    functional.route: (RouteCall, checks.check_route),
    functional.plan: (PlanCall, checks.check_plan),
}


def describe(operation: Callable[..., Any], /, *args: Any, **options: Any) -> Call:
    """The checked call that `operation(*args, **options)` would run."""
    if operation not in _OPERATIONS:
        names = ", ".join(f"turnout.{known.__name__}" for known in _OPERATIONS)
        raise bad_value(
            "operation", f"one of {names}, or a module", getattr(operation, "__name__", type(operation).__name__)
        )
    bound = inspect.signature(operation).bind(*args, **options)
    bound.apply_defaults()
    given = bound.arguments
    if operation is functional.moe_block:
        given["logits"] = given["x" if given["router_input"] is None else "router_input"]
        given["projection"] = RouterWeights(given["router_weight"], given["router_bias"], given["shared_gate"])
    if operation is functional.router_logits:
        given["projection"] = RouterWeights(given["weight"], given["bias"])
    if "logits" in given:
        given["routing"] = given["gating"] = Gating(**{name: given[name] for name in Gating._fields if name in given})
    if operation is functional.grouped_experts:
        routing, experts = functional.one_route_each(
            *(given[name] for name in ("x", "experts", "ends", "route_weights"))
        )
        given |= {"routing": routing, "experts": experts, "shared_scale": None, "status": None}
    if operation is functional.grouped_mm:
        given["weight"] = as_weight("weight", given["weight"])
    kind, check = _OPERATIONS[operation]
    call = kind(*(given[name] for name in kind._fields))
    if autocast.is_on() and isinstance(call, LayerCall | MatmulCall):
        call = autocast.layer(call) if isinstance(call, LayerCall) else autocast.matmul(call)
    check(call)
    check_records(call)
    if not inputs(call)[0].is_meta and isinstance(call, LayerCall | MatmulCall):
        checks.check_overlap(call)
    if isinstance(call, MatmulCall):
        return call._replace(weight=in_stored_order(call.weight))
    return without_idle_shared(call)


def token_count(call: Call) -> int:
    if isinstance(call, RouteCall):
        return len(call.gating.logits)
    if isinstance(call, PlanCall):
        return len(call.expert_ids)
    if isinstance(call, MatmulCall) and call.routes is not None:
        return len(call.routes.rows if isinstance(call.routes, Plan) else call.routes)
    return len(call.x)


def resized(call: Any, tokens: int) -> Any:
    """The call for another token count. What grows with it becomes meta tensors, laid out as the originals are."""
    before = max(token_count(call), 1)
    resize = partial(_resize, tokens=tokens, before=before)
    grows = ("x", "x_scale", "routing", "shared_scale", "out", "routes", "route_weights", "gating", "expert_ids")
    if isinstance(call, MatmulCall) and call.ends is not None:  # LoRA compares them with the rows' numbers
        call = call._replace(ends=_meta_rows(call.ends, len(call.ends)))
    return call._replace(**{name: resize(getattr(call, name)) for name in grows if name in call._fields})


def _resize(value: Any, tokens: int, before: int) -> Any:
    resize = partial(_resize, tokens=tokens, before=before)
    if isinstance(value, Gating):
        return value._replace(logits=resize(value.logits), expert_ids=resize(value.expert_ids))
    if isinstance(value, Routing):
        return Routing(resize(value.expert_ids), resize(value.weights))
    if isinstance(value, Plan):
        return Plan(value.offsets, resize(value.routes), resize(value.rows))
    return None if value is None else _meta_rows(value, tokens * max(len(value) // before, 1))


def _meta_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Kernels are specialised on strides and alignment, so both are kept."""
    shape, strides = (rows, *tensor.shape[1:]), tensor.stride()
    if tensor.ndim == 2 and tensor.shape[1] > 1 and strides == (1, len(tensor)):
        strides = (1, rows)
    offset = tensor.data_ptr() % 128 // tensor.itemsize
    extent = offset + 1 + last_offset(shape, strides)
    return torch.empty(extent, dtype=tensor.dtype, device="meta").as_strided(shape, strides, offset)
