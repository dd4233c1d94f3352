"""Ranks compare their calls before any data moves, since a collective that they disagree on hangs or corrupts."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ..convert.sharding import held_channels
from ..dispatch.calls import LayerCall, inputs, result_dtype
from ..errors import bad_value
from ..routing import Gating, Routing, top_k_of
from .groups import gather_on_host, is_fake
from .replicas import ReplicaCheck, token_inputs

_ERROR_CHARACTERS = 160  # JSON may need 12 bytes for one


def report_failure(error: Exception, group: dist.ProcessGroup) -> None:
    """Takes the place of `agree` on a rank that is about to raise, so that the others do not wait for it."""
    if not is_fake(group):
        gather_on_host({"error": f"{type(error).__name__}: {error}"[:_ERROR_CHARACTERS]}, group)


def agree(
    call: LayerCall, exchange: str, replicas: ReplicaCheck | None, group: dist.ProcessGroup
) -> list[tuple[int, int]]:
    """Raises on every rank or on none. Returns each rank's run of experts, unless one has a map in place of a run."""
    experts = call.experts
    placement = experts.placement
    first = 0 if placement is None else placement.offset
    held = (first, first + experts.num_experts) if placement is None or placement.map is None else None
    if is_fake(group):  # every rank is taken to be like this one, which gives it a real job's load
        return [] if held is None else [held] * group.size()
    mine = {"facts": _facts(call, exchange), "held": held, "channels": held_channels(experts)}
    reports = gather_on_host(mine | {"replicas": replicas and replicas.report}, group)
    for rank, report in enumerate(reports):
        if "error" in report:
            raise ValueError(f"rank {rank} of the group could not run this call ({report['error']})")
    for name, expected in reports[0]["facts"].items():
        for rank, report in enumerate(reports):
            if (got := report["facts"].get(name)) != expected:
                raise bad_value(name, "the same on every rank", f"{expected} on rank 0 and {got} on rank {rank}")
    runs = []
    if all(report["held"] for report in reports):
        runs = [(report["held"][0], report["held"][1]) for report in reports]
        _check_cover(runs, [report["channels"] for report in reports], experts.total_experts)
    if replicas is not None:
        replicas.judge([report["replicas"] for report in reports])
    return runs


def _facts(call: LayerCall, exchange: str) -> dict[str, Any]:
    x, routing, experts = call.x, call.routing, call.experts
    shared = experts.shared
    scores = routing.logits if isinstance(routing, Gating) else routing.weights
    facts: dict[str, Any] = {
        "exchange": exchange,
        "x.shape": list(x.shape) if exchange == "all_reduce" else f"[T, {x.shape[1]}]",
        "x.dtype": str(x.dtype),
        "x.device": x.device.type,
        "experts.total_experts": experts.total_experts,
        "top_k": top_k_of(routing),
        "router": repr(routing.router) if isinstance(routing, Gating) else None,
        "choice_bias, expert_ids and expert_scale": _given(routing),
        "dtype of the logits or route weights": str(scores.dtype),
        "experts.activation": repr(experts.activation),
        "experts.weight_on": experts.weight_on,
        "experts.rounding": experts.rounding,
        "experts.shared": shared and f"one of intermediate size {shared.intermediate_size}",
        "out_dtype": str(result_dtype(call)),
        "precision": call.precision,
        "batch_invariant": call.batch_invariant,
        "requires_grad": _wanted_gradients(call) if torch.is_grad_enabled() else [],
    }
    if exchange == "all_reduce":  # their bits are compared too
        facts["dtypes of the inputs"] = {name: str(tensor.dtype) for name, tensor in token_inputs(call).items()}
    return facts


def _given(routing: Routing | Gating) -> list[str]:
    return [
        name for name in Gating._field_defaults if isinstance(routing, Gating) and getattr(routing, name) is not None
    ]


def _wanted_gradients(call: LayerCall) -> list[str]:
    """These decide which collectives the backward pass runs."""
    routing = call.routing
    if isinstance(routing, Gating):
        routing = routing._replace(choice_bias=None)  # it never gets a gradient
    routed = call._replace(routing=routing, experts=replace(call.experts, shared=None), shared_scale=None)
    if wanted := [name for name, tensor in token_inputs(routed).items() if tensor.requires_grad]:
        return wanted
    return ["experts"] if any(tensor.requires_grad for tensor in inputs(routed)) else []


def _check_cover(runs: list[tuple[int, int]], channels: list[list[int]], total: int) -> None:
    """Tensor-parallel ranks hold the same run, and different channels of it."""
    holders = defaultdict(list)
    for run, (start, stop, _) in zip(runs, channels, strict=True):
        holders[run].append((start, stop))
    size = channels[0][2]
    if not _tile(holders, total) or not all(_tile(spans, size) for spans in holders.values()):
        got = ", ".join(
            f"{first} to {last - 1}" + (f" (channels {start} to {stop - 1})" if stop - start != size else "")
            for (first, last), (start, stop, _) in zip(runs, channels, strict=True)
        )
        raise bad_value("experts.placement", f"shares that cover the {total} experts once", f"experts {got}")


def _tile(spans: Iterable[tuple[int, int]], size: int) -> bool:
    starts, stops = zip(*sorted(spans), strict=True)
    return (*starts, size) == (0, *stops)
