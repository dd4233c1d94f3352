"""`torch.library` ops, so that tracers and autograd see each call as one opaque node. Their schemas are private.

An op takes only tensors and scalars, so a call travels as its leaves, plus a string that says how they nest.
Ops write to no argument: `out` and `status` are filled by ordinary copies afterwards, which tracers understand.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch

from . import training
from .activations import Activation
from .device import gpu_of
from .dispatch import background, execute
from .dispatch.calls import (
    Call,
    LayerCall,
    LogitsCall,
    MatmulCall,
    PlanCall,
    RouteCall,
    empty_logits,
    inputs,
    result_buffer,
    result_dtype,
    result_shape,
    with_logits,
)
from .errors import plain
from .routing import Gating, Router, RouterWeights, Routing
from .schedule import Plan
from .tracing import needs_op
from .weights import Experts, Lora, Placement, Weight, experts_in_stored_order

# An exported solution bundles this package under another name, and may be loaded beside it.
_NAMESPACE = "".join(character if character.isalnum() else "_" for character in __package__)

_TUPLES: tuple[Any, ...] = (LayerCall, MatmulCall, RouteCall, LogitsCall, PlanCall, Gating, RouterWeights)
_DATACLASSES: tuple[Any, ...] = (Activation, Experts, Lora, Placement, Plan, Router, Routing, Weight)
_RECORDS = {kind.__name__: (kind, kind._fields) for kind in _TUPLES} | {
    kind.__name__: (kind, tuple(field.name for field in fields(kind))) for kind in _DATACLASSES
}
_CONSTANTS = {str(value): value for value in (None, False, True, torch.bfloat16, torch.float16, torch.float32)}


def layer(call: LayerCall) -> torch.Tensor:
    if not _is_trained(call):
        return _with_outputs(_layer_op, call)
    call = for_training(with_logits(call, logits), _choose)
    return _with_outputs(_keeping_op if training.keeps(call) else _layer_op, call)


def grouped_mm(call: MatmulCall) -> torch.Tensor:
    return _with_outputs(_grouped_mm_op, call)


def route(call: RouteCall) -> Routing:
    return Routing(*_apply(_route_op, for_training(call, _choose) if _is_trained(call) else call))


def logits(call: LogitsCall) -> torch.Tensor:
    return _apply(_logits_op, call)[0]


def plan(call: PlanCall) -> Plan:
    return Plan(*_apply(_plan_op, call))


def zeros_for(call: Call) -> Any:
    """In place of the call's result. They need a gradient if that would."""
    if isinstance(call, PlanCall):
        return Plan(*(each.zero_() for each in _fake_plan(call)))
    if isinstance(call, RouteCall):
        ids, weights = (each.zero_() for each in _fake_routing(call))
        return Routing(ids, weights.requires_grad_(_is_trained(call)).clone())
    if isinstance(call, LogitsCall):
        return empty_logits(call).zero_().requires_grad_(_is_trained(call)).clone()
    zeros = call.x.new_zeros(result_shape(call), dtype=result_dtype(call), requires_grad=_is_trained(call))
    return zeros.clone() if call.out is None else call.out.copy_(zeros)


def _is_trained(call: Call) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in inputs(call)])


def for_training(call: Any, choose: Callable[[RouteCall], torch.Tensor]) -> Any:
    """The call as autograd is to keep it. `choose` gives the ids of a routing."""
    if isinstance(call, RouteCall):
        return call._replace(gating=_with_choice_made(call, choose))
    if not isinstance(call, LayerCall):
        return call
    if isinstance(call.routing, Gating):
        call = call._replace(
            routing=_with_choice_made(RouteCall(call.routing, call.backend, call.batch_invariant), choose)
        )
    return call._replace(experts=experts_in_stored_order(call.experts))


def _with_choice_made(call: RouteCall, choose: Callable[[RouteCall], torch.Tensor]) -> Gating:
    """Load balancing may change the bias before the backward pass, so that is given the choice and not the bias."""
    gating = call.gating
    if gating.choice_bias is None:
        return gating
    ids = gating.expert_ids
    if ids is None:
        ids = choose(call._replace(gating=Gating(gating.logits.detach(), gating.router, gating.choice_bias.detach())))
    return gating._replace(choice_bias=None, expert_ids=ids)


def _choose(call: RouteCall) -> torch.Tensor:
    return _apply(_route_op, call)[0]


def _with_outputs(op: Any, call: Any) -> torch.Tensor:
    status = None if call.status is None else call.status.clone()  # autograd saves it, so it must not change
    result, *others = _apply(op, call._replace(out=None, out_dtype=result_dtype(call), status=status))
    if call.status is not None:
        call.status.copy_(others[0])
    return result if call.out is None else call.out.copy_(result)


class _Op(NamedTuple):
    registered: Any
    run: Any  # what it wraps: the dispatcher would cost more host time than the launches do


def _apply(op: _Op, call: Any) -> list[torch.Tensor]:
    leaves = _Leaves([], [], [], [])
    _flatten(call, leaves)
    scalars = leaves.ints, leaves.floats, " ".join(leaves.words)
    if needs_op(leaves.tensors):
        return op.registered(leaves.tensors, *scalars)
    return _Eager.apply(op.run, call, scalars, *leaves.tensors)


class _Leaves(NamedTuple):
    tensors: Any
    ints: Any
    floats: Any
    words: Any  # one for each node, parents first


def _flatten(value: Any, leaves: _Leaves) -> None:
    if isinstance(value, torch.Tensor):
        leaves.words.append("tensor")
        leaves.tensors.append(value)
    elif value is None or isinstance(value, bool | str | torch.dtype):
        leaves.words.append(str(plain(value)))
    elif isinstance(value, int):
        leaves.words.append("int")
        leaves.ints.append(plain(value))
    elif isinstance(value, float):
        leaves.words.append("float")
        leaves.floats.append(plain(value))
    elif type(value) is tuple:
        leaves.words.append(f"tuple{len(value)}")
        for each in value:
            _flatten(each, leaves)
    else:
        name = type(value).__name__
        if name not in _RECORDS:  # a subclass means nothing to a backend
            name = next(known for known, (kind, _) in _RECORDS.items() if isinstance(value, kind))
        leaves.words.append(name)
        for field in _RECORDS[name][1]:
            _flatten(getattr(value, field), leaves)


def unflatten(tensors: list[torch.Tensor], ints: list[int], floats: list[float], nesting: str) -> Any:
    return _read(iter(nesting.split()), {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)})


def _read(words: Iterator[str], leaves: dict[str, Iterator[Any]]) -> Any:
    """Not a closure: one that called itself would keep the tensors alive until the collector runs."""
    word = next(words)
    if word in leaves:
        return next(leaves[word])
    if word.startswith("tuple"):
        return tuple([_read(words, leaves) for _ in range(int(word.removeprefix("tuple")))])
    if word not in _RECORDS:
        return _CONSTANTS.get(word, word)
    kind, names = _RECORDS[word]
    values = {name: _read(words, leaves) for name in names}
    if kind in _TUPLES:
        return kind(**values)
    record = object.__new__(kind)  # it was checked when it was first built
    vars(record).update(values)
    return record


def _define(name: str, run: Callable[..., list[torch.Tensor]], fake: Callable[[Any], list[torch.Tensor]]) -> _Op:
    def on_leaves(
        tensors: list[torch.Tensor], ints: list[int], floats: list[float], nesting: str
    ) -> list[torch.Tensor]:
        return _run_on(tensors[0], run, unflatten(tensors, ints, floats, nesting), run is _run_and_keep)

    op = torch.library.custom_op(f"{_NAMESPACE}::{name}", on_leaves, mutates_args=())
    op.register_fake(lambda *leaves: fake(unflatten(*leaves)))
    op.register_autograd(_backward, setup_context=_save)
    return _Op(op, run)


def _run_on(first: torch.Tensor, run: Callable[..., list[torch.Tensor]], call: Any, trains: bool) -> list[torch.Tensor]:
    gpu = gpu_of(first.device)
    with torch.cuda.device_of(first), background.ahead_of(call, gpu, () if trains else None):
        return run(call, gpu)


def _run_with_status(run: Callable[..., torch.Tensor]) -> Callable[..., list[torch.Tensor]]:
    def results(call: Any, gpu: Any) -> list[torch.Tensor]:
        if call.status is None:
            return [run(call, gpu)]
        flag = call.status.clone()
        return [run(call._replace(status=flag), gpu), flag]

    return results


def _run_and_keep(call: LayerCall, gpu: Any) -> list[torch.Tensor]:
    kept: list[torch.Tensor] = []
    return _run_with_status(partial(training.layer, kept=kept))(call, gpu) + kept


def _run_to_record(run: Callable[..., Routing | Plan]) -> Callable[..., list[torch.Tensor]]:
    def results(call: Any, gpu: Any) -> list[torch.Tensor]:
        # A backend may cut its results from one allocation, and those of an op must not share one.
        tensors = vars(run(call, gpu)).values()
        return [tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone() for tensor in tensors]

    return results


def _fake_result(call: LayerCall | MatmulCall) -> list[torch.Tensor]:
    return [result_buffer(call)] + ([] if call.status is None else [torch.empty_like(call.status)])


def _fake_routing(call: RouteCall) -> list[torch.Tensor]:
    logits, top_k = call.gating.logits, call.gating.router.top_k
    return [logits.new_empty(logits.shape[0], top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)]


def _fake_plan(call: PlanCall) -> list[torch.Tensor]:
    ids = call.expert_ids
    return [ids.new_empty(shape, dtype=torch.int32) for shape in ((call.num_experts + 1,), (ids.numel(),), ids.shape)]


def _gradients(
    tensors: list[torch.Tensor],
    ints: list[int],
    floats: list[float],
    nesting: str,
    wanted: list[int],
    upstream: torch.Tensor,
    kept: list[torch.Tensor],
) -> list[torch.Tensor]:
    """The gradients of the `wanted` tensors of any call, each laid out as `empty_like` would."""
    tensors = [tensor.detach() for tensor in tensors]  # one that was given twice becomes two, with a gradient each
    call, leaves = unflatten(tensors, ints, floats, nesting), [tensors[index] for index in wanted]
    gpu, without_autocast = gpu_of(upstream.device), torch.autocast(upstream.device.type, enabled=False)
    with torch.cuda.device_of(upstream), without_autocast, background.ahead_of(call, gpu, leaves):
        return training.gradients(call, leaves, upstream, kept, gpu)


_gradients_op = torch.library.custom_op(f"{_NAMESPACE}::gradients", _gradients, mutates_args=())


@_gradients_op.register_fake
def _fake_gradients(tensors: list[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    return [torch.empty_like(tensors[index]) for index in others[3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    tensors, *ctx.scalars = inputs
    ctx.count, ctx.wanted = len(tensors), [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.result, *kept = (index for index, tensor in enumerate(output) if tensor.is_floating_point())
    ctx.save_for_backward(*tensors, *(output[index] for index in kept))
    ctx.mark_non_differentiable(*(output[index] for index in kept))
    ctx.set_materialize_grads(False)  # or each tensor that is kept would get a gradient of zeros


def _backward(ctx: Any, upstream: list[torch.Tensor | None]) -> tuple[Any, ...]:
    saved, found, (ints, floats, nesting) = list(ctx.saved_tensors), {}, ctx.scalars
    if (of_result := upstream[ctx.result]) is not None:
        # The op has no derivative of its own, and says so if a second one is asked for.
        run = _gradients_op if torch.is_grad_enabled() or needs_op([of_result, *saved]) else _gradients
        results = run(saved[: ctx.count], ints, floats, nesting, ctx.wanted, of_result, saved[ctx.count :])
        found = dict(zip(ctx.wanted, results, strict=True))
    # An empty list passes for a list of tensors.
    return [found.get(index) for index in range(ctx.count)], *(None if each else [] for each in ctx.scalars)


class _Eager(torch.autograd.Function):
    """An op's node in autograd's graph, for when nothing traces it."""

    @staticmethod
    def forward(ctx: Any, run: Any, call: Any, scalars: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = _run_on(tensors[0], run, call, any(ctx.needs_input_grad))
        _save(ctx, (tensors, *scalars), output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *_backward(ctx, list(upstream))[0]


_layer_op = _define("layer", _run_with_status(training.layer), _fake_result)
_keeping_op = _define("layer_keeping", _run_and_keep, lambda call: _fake_result(call) + training.empty_kept(call))
_grouped_mm_op = _define("grouped_mm", _run_with_status(training.grouped_mm), _fake_result)
_route_op = _define("route", _run_to_record(execute.route), _fake_routing)
_logits_op = _define("logits", lambda call, gpu: [execute.logits(call, gpu)], lambda call: [empty_logits(call)])
_plan_op = _define("plan", _run_to_record(execute.plan), _fake_plan)
