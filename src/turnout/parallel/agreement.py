"""Ranks compare their calls before any data moves, since a collective that they disagree on hangs or corrupts."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from ..calls import LayerCall, inputs, result_dtype
from ..errors import bad_value
from ..routing import Gating, top_k_of
from .groups import gather_on_host

_ERROR_CHARACTERS = 160  # JSON may need 12 bytes for one


def report_failure(error: Exception, group: dist.ProcessGroup) -> None:
    """Takes the place of `agree` on a rank that is about to raise, so that the others do not wait for it."""
    gather_on_host({"error": f"{type(error).__name__}: {error}"[:_ERROR_CHARACTERS]}, group)


@torch.compiler.disable
def agree(call: LayerCall, exchange: str, group: dist.ProcessGroup) -> list[tuple[int, int]]:
    """Raises on every rank or on none. Returns each rank's run of experts, unless one has a map in place of a run."""
    experts = call.experts
    placement = experts.placement
    first = 0 if placement is None else placement.offset
    held = [first, first + experts.num_experts] if placement is None or placement.map is None else None
    reports = gather_on_host({"facts": _facts(call, exchange), "held": held}, group)
    for rank, report in enumerate(reports):
        if "error" in report:
            raise ValueError(f"rank {rank} of the group could not run this call ({report['error']})")
    for name, expected in reports[0]["facts"].items():
        for rank, report in enumerate(reports):
            if (got := report["facts"].get(name)) != expected:
                raise bad_value(name, "the same on every rank", f"{expected} on rank 0 and {got} on rank {rank}")
    if any(report["held"] is None for report in reports):
        return []
    runs = [(report["held"][0], report["held"][1]) for report in reports]
    _check_cover(runs, experts.total_experts)
    return runs


def _facts(call: LayerCall, exchange: str) -> dict[str, Any]:
    x, routing, experts = call.x, call.routing, call.experts
    shared = experts.shared
    scores = routing.logits if isinstance(routing, Gating) else routing.weights
    return {
        "exchange": exchange,
        "x.shape": list(x.shape) if exchange == "all_reduce" else f"[T, {x.shape[1]}]",
        "x.dtype": str(x.dtype),
        "x.device": x.device.type,
        "experts.total_experts": experts.total_experts,
        "top_k": top_k_of(routing),
        "router": repr(routing.router) if isinstance(routing, Gating) else None,
        "dtype of the logits or route weights": str(scores.dtype),
        "experts.activation": repr(experts.activation),
        "experts.weight_on": experts.weight_on,
        "experts.rounding": experts.rounding,
        "experts.shared": shared and f"one of intermediate size {shared.intermediate_size}",
        "out_dtype": str(result_dtype(call)),
        "precision": call.precision,
        "requires_grad": _wanted_gradients(call) if torch.is_grad_enabled() else [],
    }


def _wanted_gradients(call: LayerCall) -> list[str]:
    """These decide which collectives the backward pass runs."""
    routing = call.routing
    named = {"x": call.x} | (routing._asdict() if isinstance(routing, Gating) else vars(routing))
    wanted = [name for name, value in named.items() if getattr(value, "requires_grad", False)]
    if wanted:
        return wanted
    routed = call._replace(experts=replace(call.experts, shared=None), shared_scale=None)
    return ["experts"] if any(tensor.requires_grad for tensor in inputs(routed)) else []


def _check_cover(runs: list[tuple[int, int]], total: int) -> None:
    """Runs must follow each other from 0 to `total`. Tensor-parallel ranks hold the same one."""
    holders = Counter(runs)
    starts, stops = zip(*sorted(holders), strict=True)
    if (*starts, total) != (0, *stops) or len(set(holders.values())) > 1:
        got = ", ".join(f"{start} to {stop - 1}" for start, stop in runs)
        raise bad_value("experts.placement", f"shares that cover the {total} experts once", f"experts {got}")
