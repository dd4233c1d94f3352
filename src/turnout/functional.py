"""The public operations. Each checks its arguments, then runs them directly or, for a tracer or autograd, as an op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from . import ops, tracing, training
from .backends.common.replay import find_script, replay
from .device import Gpu, gpu_of
from .dispatch import autocast, background, checks, execute
from .dispatch.calls import (
    Call,
    LayerCall,
    LogitsCall,
    MatmulCall,
    PlanCall,
    RouteCall,
    built,
    inputs,
    result_dtype,
    without_idle_shared,
)
from .formats import strips
from .routing import Gating, Router, RouterWeights, Routing
from .schedule import Plan
from .weights import Experts, Placement, Weight, as_weight, in_stored_order


def moe_block(
    x: torch.Tensor,
    router_weight: torch.Tensor,
    router: Router,
    experts: Experts,
    *,
    router_bias: torch.Tensor | None = None,
    router_input: torch.Tensor | None = None,
    shared_gate: torch.Tensor | None = None,
    choice_bias: torch.Tensor | None = None,
    expert_ids: torch.Tensor | None = None,
    expert_scale: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    shared_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "fast",
    batch_invariant: bool = False,
    status: torch.Tensor | None = None,
    max_scratch_bytes: int | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The whole block, from `x` [T, H] and `router_weight` [E, H] to the output [T, H].

    It is `router_logits` followed by `moe`, bit for bit and in fewer launches, and takes the options of `moe`.

    Args:
        router_bias: [E], added to the logits.
        router_input: [T, H], what the router and the shared gate read in place of `x`. FP8 `x` needs it.
        shared_gate: [H], which gives `shared_scale=sigmoid(x @ shared_gate)`.
    """
    rows, weights = x if router_input is None else router_input, RouterWeights(router_weight, router_bias, shared_gate)
    gating = Gating(rows, router, choice_bias, expert_ids, expert_scale, weights)
    options = out, out_dtype, precision, batch_invariant, status, max_scratch_bytes, backend
    return run_layer(LayerCall(x, x_scale, gating, experts, shared_scale, *options))


def router_logits(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> torch.Tensor:
    """`linear(x, weight, bias)` in fp32, [T, E], under autocast too. Each may be in bf16, fp16 or fp32.

    The options are as in `apply_experts`.
    """
    return run_logits(LogitsCall(x, RouterWeights(weight, bias), batch_invariant, backend))


def moe(
    x: torch.Tensor,
    logits: torch.Tensor,
    router: Router,
    experts: Experts,
    *,
    choice_bias: torch.Tensor | None = None,
    expert_ids: torch.Tensor | None = None,
    expert_scale: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    shared_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "fast",
    batch_invariant: bool = False,
    status: torch.Tensor | None = None,
    max_scratch_bytes: int | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """The whole layer, from `x` [T, H] and `logits` [T, E] to the output [T, H].

    It is `route` followed by `apply_experts`, in fewer launches, and takes the options of both.
    """
    gating = Gating(logits, router, choice_bias, expert_ids, expert_scale)
    options = out, out_dtype, precision, batch_invariant, status, max_scratch_bytes, backend
    return run_layer(LayerCall(x, x_scale, gating, experts, shared_scale, *options))


def apply_experts(
    x: torch.Tensor,
    routing: Routing,
    experts: Experts,
    *,
    x_scale: torch.Tensor | None = None,
    shared_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "fast",
    batch_invariant: bool = False,
    status: torch.Tensor | None = None,
    max_scratch_bytes: int | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Each token's weighted sum over its experts, [T, H]. An id that is not held here adds nothing.

    Args:
        x: [T, H] in bf16, fp16 or fp32 (with dense weights, their dtype), or in FP8 E4M3.
        x_scale: for FP8 `x`, fp32 [T, ceil(H / 128)], which multiplies.
        shared_scale: [T], each token's route weight for the shared expert; 1 unless given.
        out: where to write the result. It may not overlap an input.
        out_dtype: bf16, fp16 or fp32. By default that of `x`; for FP8 `x`, that of dense weights or else bf16.
        precision: with FP8 weights, "fast" may round activations to FP8, and "high" does not. "fp8" is "fast"
            that may round them beside MXFP4 weights too.
        batch_invariant: a token's output has the same bits whatever else is in the batch.
        status: an int32 tensor of one element turns on strict mode. An id that names no expert, here or elsewhere,
            sets it to 1 and makes that token NaN. It is never cleared, and the host does not wait for it.
        max_scratch_bytes: work in chunks of tokens, 16 at the least, that need no more temporary memory than this.
        backend: "hopper", "ampere", "triton" or "torch". By default the GPU's own Gluon backend if that can run the
            call, and else "triton". A GPU never falls back to "torch".
    """
    options = out, out_dtype, precision, batch_invariant, status, max_scratch_bytes, backend
    return run_layer(LayerCall(x, x_scale, routing, experts, shared_scale, *options))


def route(
    logits: torch.Tensor,
    router: Router,
    *,
    choice_bias: torch.Tensor | None = None,
    expert_ids: torch.Tensor | None = None,
    expert_scale: torch.Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Routing:
    """Each token's experts and their weights, from `logits` [T, E].

    Args:
        choice_bias: [E], added to the scores to choose experts, but not to weigh them.
        expert_ids: [T, K], the choice if it is already made. An id out of range becomes -1, and weighs 0.
        expert_scale: [E], multiplies the final weights.
        batch_invariant, backend: as in `apply_experts`.
    """
    gating = Gating(logits, router, choice_bias, expert_ids, expert_scale)
    return _run(_ROUTE, RouteCall(gating, backend, batch_invariant))


def plan(
    expert_ids: torch.Tensor, num_experts: int, *, placement: Placement | None = None, backend: str | None = None
) -> Plan:
    """Sorts the routes in `expert_ids` [T, K] by expert, once for any number of `grouped_mm` calls.

    `num_experts` counts the experts held here, and `placement` says which they are.
    """
    return _run(_PLAN, PlanCall(expert_ids, num_experts, placement, backend))


def grouped_mm(
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    routes: Plan | torch.Tensor | None = None,
    *,
    ends: torch.Tensor | None = None,
    route_weights: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "fast",
    status: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Each route's row times its expert's weight, plus the bias: [T * K, out], in route order.

    A route whose expert is not held here gives a row of zeros. Other options are as in `apply_experts`; `out` must
    be contiguous.

    Args:
        x: a row for each token [T, in], or for each route [T * K, in].
        weight: [E, out, in], in any format.
        routes: expert ids [T, K], or their `plan`.
        ends: in place of `routes`, for rows that are sorted by expert already: int32 [E] on the device, one past
            each expert's last row, like the `offs` of `torch._grouped_mm`. Rows past the last end give zeros.
        route_weights: [T, K] or [T * K], multiplies the rows of the result.
    """
    tracing.refuse_jit_trace()
    options = out, out_dtype, precision, status, backend
    call = MatmulCall(x, x_scale, as_weight("weight", weight), routes, ends, route_weights, *options)
    return run_matmul(autocast.matmul(call) if autocast.is_on() else call)


def grouped_experts(
    x: torch.Tensor,
    experts: Experts,
    *,
    ends: torch.Tensor,
    route_weights: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "fast",
    batch_invariant: bool = False,
    max_scratch_bytes: int | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Each row of `x` [R, H] through its expert, for rows that are sorted by expert already: [R, H].

    Other options are as in `apply_experts`.

    Args:
        experts: with no shared expert, as a row is a route and not a token.
        ends: int32 [E] on the device, one past the last row of each expert that is held here, like the `offs` of
            `torch._grouped_mm`. Rows past the last end give zeros.
        route_weights: [R], applied where the experts' `weight_on` says.
    """
    routing, experts = one_route_each(x, experts, ends, route_weights)
    options = out, out_dtype, precision, batch_invariant, None, max_scratch_bytes, backend
    return run_layer(LayerCall(x, x_scale, routing, experts, None, *options))


def one_route_each(
    x: torch.Tensor, experts: Experts, ends: torch.Tensor, route_weights: torch.Tensor | None
) -> tuple[Routing, Experts]:
    """Sorted rows as the tokens of a layer with K = 1."""
    tracing.refuse_jit_trace()
    checks.check_sorted_rows(x, experts, ends, route_weights)
    rows = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
    ids = torch.searchsorted(ends.contiguous(), rows, right=True, out_int32=True)
    weights = torch.ones_like(rows, dtype=torch.float32) if route_weights is None else route_weights
    held = experts if experts.placement is None else replace(experts, placement=None)
    return Routing(ids[:, None], weights[:, None]), held


def run_matmul(call: MatmulCall) -> torch.Tensor:
    if strips.is_deinterleaved(call.weight.data):
        checks.check_matmul(call)
        stored = call._replace(weight=in_stored_order(call.weight), out=None, out_dtype=result_dtype(call))
        result = strips.interleave(run_matmul(stored))
        return result if call.out is None else call.out.copy_(result)
    return _run(_MATMUL, call)


def run_logits(call: LogitsCall) -> torch.Tensor:
    return _run(_LOGITS, call)


def run_layer(call: LayerCall) -> torch.Tensor:
    return _run(_LAYER, autocast.layer(built(call)) if autocast.is_on() else call)


@dataclass(frozen=True, eq=False)
class _Operation:
    check: Callable[[Any], None]
    directly: Callable[[Any, Gpu | None], Any]
    as_op: Callable[[Any], Any]

    def __call__(self, call: Any, gpu: Gpu) -> Any:
        """What is made into a script. Its guards then say which other calls would pass the checks."""
        self.check(call := built(call))
        return self.directly(without_idle_shared(call), gpu)


_LAYER = _Operation(checks.check_layer, training.layer, ops.layer)
_MATMUL = _Operation(checks.check_matmul, training.grouped_mm, ops.grouped_mm)
_ROUTE = _Operation(checks.check_route, execute.route, ops.route)
_LOGITS = _Operation(checks.check_logits, execute.logits, ops.logits)
_PLAN = _Operation(checks.check_plan, execute.plan, ops.plan)
_collected: ContextVar[list[Call] | None] = ContextVar("collected", default=None)


@contextmanager
def collect_calls() -> Iterator[list[Call]]:
    """Inside, calls are checked and listed, and give zeros."""
    calls: list[Call] = []
    token = _collected.set(calls)
    try:
        yield calls
    finally:
        _collected.reset(token)


def _run(operation: _Operation, given: Any) -> Any:
    tracing.refuse_jit_trace()
    is_eager = not torch.compiler.is_compiling()
    collected = _collected.get() if is_eager else None
    if is_eager and collected is None and (script := find_script(operation, given)):
        _claim_outputs(given)
        return script()
    operation.check(call := built(given))
    if collected is not None:
        collected.append(without_idle_shared(call))
        return ops.zeros_for(call)
    tensors = inputs(call) + _outputs(call)
    is_traced = tracing.needs_op(tensors)
    if is_traced and tracing.has_dual_level():
        checks.check_no_tangents(call)
    if is_traced or (torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])):
        if _outputs(call) and tracing.have_addresses(tensors):
            checks.check_overlap(call)
        return operation.as_op(without_idle_shared(call))
    # Going through the dispatcher would cost more host time than the launches do.
    _claim_outputs(call)
    gpu = gpu_of(tensors[0].device)
    with torch.cuda.device_of(tensors[0]), background.ahead_of(without_idle_shared(call), gpu):
        if gpu is not None and execute.is_one_script(call):
            return replay(operation, given, gpu)
        return operation.directly(without_idle_shared(call), gpu)


def _outputs(call: Call) -> list[torch.Tensor]:
    written = (call.out, call.status) if isinstance(call, LayerCall | MatmulCall) else ()
    return [tensor for tensor in written if tensor is not None]


def _claim_outputs(call: Any) -> None:
    if written := _outputs(call):
        checks.check_overlap(built(call))
        if written[0] is call.out:
            torch.autograd.graph.increment_version(call.out)
