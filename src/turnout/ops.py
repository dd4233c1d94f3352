"""`torch.library` ops, so that tracers and autograd see each call as one opaque node. Their schemas are private.

An op takes only tensors and scalars, so a call travels as its leaves, plus a string that says how they nest.
Ops write to no argument: `out` and `status` are filled by ordinary copies afterwards, which tracers understand.
"""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from . import dispatch
from .activations import Activation
from .calls import LayerCall, MatmulCall, PlanCall, RouteCall, result_buffer, result_dtype
from .device import gpu_of
from .routing import Gating, Router, Routing
from .schedule import Plan
from .weights import Experts, Placement, Weight

# An exported solution bundles this package under another name, and may be loaded beside it.
_NAMESPACE = "".join(character if character.isalnum() else "_" for character in __package__)

_TUPLES: tuple[Any, ...] = (LayerCall, MatmulCall, RouteCall, PlanCall, Gating)
_DATACLASSES: tuple[Any, ...] = (Activation, Experts, Placement, Plan, Router, Routing, Weight)
_RECORDS = {kind.__name__: (kind, kind._fields) for kind in _TUPLES} | {
    kind.__name__: (kind, tuple(field.name for field in fields(kind))) for kind in _DATACLASSES
}
_CONSTANTS = {str(value): value for value in (None, False, True, torch.bfloat16, torch.float16, torch.float32)}


def layer(call: LayerCall) -> torch.Tensor:
    return _with_outputs(_layer_op, call)


def grouped_mm(call: MatmulCall) -> torch.Tensor:
    return _with_outputs(_grouped_mm_op, call)


def route(call: RouteCall) -> Routing:
    return Routing(*_apply(_route_op, call))


def plan(call: PlanCall) -> Plan:
    return Plan(*_apply(_plan_op, call))


def _with_outputs(op: Any, call: Any) -> torch.Tensor:
    result, *flag = _apply(op, call._replace(out=None, out_dtype=result_dtype(call)))
    if call.status is not None:
        call.status.copy_(flag[0])
    return result if call.out is None else call.out.copy_(result)


def _apply(op: Any, call: Any) -> list[torch.Tensor]:
    leaves = _Leaves([], [], [], [])
    _flatten(call, leaves)
    return op(leaves.tensors, leaves.ints, leaves.floats, " ".join(leaves.words))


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
        leaves.words.append(str(value))
    elif isinstance(value, int):
        leaves.words.append("int")
        leaves.ints.append(value)
    elif isinstance(value, float):
        leaves.words.append("float")
        leaves.floats.append(value)
    elif type(value) is tuple:
        leaves.words.append("pair")
        _flatten(value[0], leaves)
        _flatten(value[1], leaves)
    else:
        name = "Experts" if isinstance(value, Experts) else type(value).__name__  # prepared ones are a subclass
        leaves.words.append(name)
        for field in _RECORDS[name][1]:
            _flatten(getattr(value, field), leaves)


def _unflatten(tensors: list[torch.Tensor], ints: list[int], floats: list[float], nesting: str) -> Any:
    words = iter(nesting.split())
    leaves: dict[str, Iterator[Any]] = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}

    def read() -> Any:
        word = next(words)
        if word in leaves:
            return next(leaves[word])
        if word == "pair":
            return read(), read()
        if word not in _RECORDS:
            return _CONSTANTS.get(word, word)
        kind, names = _RECORDS[word]
        values = {name: read() for name in names}
        if kind in _TUPLES:
            return kind(**values)
        record = object.__new__(kind)  # it was checked when it was first built
        vars(record).update(values)
        return record

    return read()


def _define(name: str, run: Callable[..., list[torch.Tensor]], fake: Callable[[Any], list[torch.Tensor]]) -> Any:
    @torch.library.custom_op(f"{_NAMESPACE}::{name}", mutates_args=())
    def op(tensors: list[torch.Tensor], ints: list[int], floats: list[float], nesting: str) -> list[torch.Tensor]:
        with torch.cuda.device_of(tensors[0]):
            return run(_unflatten(tensors, ints, floats, nesting), gpu_of(tensors[0].device))

    op.register_fake(lambda *leaves: fake(_unflatten(*leaves)))
    op.register_autograd(_backward, setup_context=_note_inputs)
    return op


def _run_with_status(run: Callable[..., torch.Tensor]) -> Callable[..., list[torch.Tensor]]:
    def results(call: Any, gpu: Any) -> list[torch.Tensor]:
        if call.status is None:
            return [run(call, gpu)]
        flag = call.status.clone()
        return [run(call._replace(status=flag), gpu), flag]

    return results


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


@torch.library.custom_op(f"{_NAMESPACE}::missing_gradient", mutates_args=())
def _missing_gradient(upstream: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """An op, so that it raises when a backward pass is run, and not when `torch.compile` traces one just in case."""
    raise NotImplementedError("Turnout has no backward pass: detach its inputs, or call it under torch.no_grad()")


_missing_gradient.register_fake(lambda upstream, shape, dtype: upstream.new_empty(shape, dtype=dtype))


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.wanted = [(tensor.shape, tensor.dtype) if tensor.requires_grad else None for tensor in inputs[0]]
    ctx.scalars = [None if scalars else [] for scalars in inputs[1:]]  # an empty list passes for a list of tensors
    ctx.result = next(index for index, tensor in enumerate(output) if tensor.is_floating_point())


def _backward(ctx: Any, upstream: list[torch.Tensor]) -> tuple[Any, ...]:
    return [like and _missing_gradient(upstream[ctx.result], *like) for like in ctx.wanted], *ctx.scalars


_layer_op = _define("layer", _run_with_status(dispatch.layer), _fake_result)
_grouped_mm_op = _define("grouped_mm", _run_with_status(dispatch.grouped_mm), _fake_result)
_route_op = _define("route", _run_to_record(dispatch.route), _fake_routing)
_plan_op = _define("plan", _run_to_record(dispatch.plan), _fake_plan)
