"""One token count of one layer: how wrong, how fast, and how near the roofline."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import reference
from ..functional import moe
from ..testing import error_limit, row_errors
from .roofline import Ceilings, Floor, floor_of
from .timing import time_calls
from .workload import Batch, Workload

CHECKED_ROWS = 64  # the oracle is slow
_PER_TOKEN = ("x", "x_scale", "logits", "expert_ids", "shared_scale")
_FEW_TOKENS, _DRAWS = 8, 8


class Measurement(NamedTuple):
    tokens: int
    seconds: float
    baseline_seconds: float | None
    floor: Floor
    error: float  # of the worst row
    error_limit: float

    @property
    def right(self) -> bool:
        return self.error <= self.error_limit

    @property
    def roofline_share(self) -> float:
        return self.floor.seconds / self.seconds


def measure(
    workload: Workload,
    tokens: int,
    options: dict[str, Any],
    ceilings: Ceilings,
    baseline: Callable[[Batch], torch.Tensor] | None = None,
) -> Measurement:
    device, experts = workload.device, workload.layer.experts
    # With a share of the experts and few tokens, the work depends on the luck of the routing.
    draws = _DRAWS if experts.placement and tokens <= _FEW_TOKENS else 1
    errors, floors, times, baseline_times = [], [], [], []
    for seed in range(draws):
        batch = workload.batch(tokens, seed)
        call = partial(moe, **batch, **options)
        out = call()
        errors.append(_worst_error(out, batch))
        floors.append(_floor(batch, out, ceilings, options["precision"]))
        times.append(statistics.median(time_calls(call, device, graph=options["backend"] != "torch")))
        if baseline:
            baseline_times.append(statistics.median(time_calls(partial(baseline, batch), device)))
    return Measurement(
        tokens,
        statistics.mean(times),
        statistics.mean(baseline_times) if baseline else None,
        Floor(statistics.mean(floor.seconds for floor in floors), floors[0].bound),
        max(errors),
        error_limit(experts, precision=options["precision"]),
    )


def _worst_error(out: torch.Tensor, batch: Batch) -> float:
    if not out.isfinite().all():
        return torch.inf
    rows = torch.linspace(0, len(out) - 1, min(len(out), CHECKED_ROWS), dtype=torch.float64).long().to(out.device)
    sample = {name: value[rows] if name in _PER_TOKEN else value for name, value in batch.items()}
    return row_errors(out[rows], reference.moe(**sample)).max().item()


def _floor(batch: Batch, out: torch.Tensor, ceilings: Ceilings, precision: str) -> Floor:
    given = {name: batch.get(name) for name in ("choice_bias", "expert_ids")}
    ids = reference.route(batch["logits"], batch["router"], **given).expert_ids
    row_bytes = batch["x"][0].nbytes + batch["logits"][0].nbytes + out[0].nbytes
    return floor_of(batch["experts"], ids, row_bytes, ceilings, precision)
