"""Measurements as tables for people, and as JSON for programs."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.table import Table

from ..dryrun.explain import Explanation
from .measurement import CHECKED_ROWS, Measurement
from .presets import PRESETS
from .roofline import Ceilings
from .workload import Workload


def summary(workload: Workload, result: Measurement, ceilings: Ceilings, explanation: Explanation) -> Table:
    rows = min(result.tokens, CHECKED_ROWS)
    verdict = "within" if result.right else "OVER"
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for row in (
        ("model", workload.name),
        ("layer", workload.describe()),
        ("device", workload.device_name),
        ("tokens", str(result.tokens)),
        ("error", f"{result.error:.2%} in the worst of {rows} rows, {verdict} the limit of {result.error_limit:.0%}"),
        ("time", _duration(result.seconds)),
        ("roofline", f"{result.roofline_share:.0%} ({result.floor.bound}-bound: {_limits(ceilings)})"),
        ("backend", explanation.backend),
        *((f"not {name}", reason) for name, reason in explanation.declined.items()),
        ("kernels", ", ".join(explanation.kernels) or "PyTorch's own"),
    ):
        table.add_row(*row)
    return table


def sweep_table(sweep: Sequence[Measurement]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("tokens", "Turnout", "PyTorch", "speed-up", "roofline", "bound by", "worst row"):
        table.add_column(heading, justify="right")
    for point in sweep:
        assert point.baseline_seconds is not None
        table.add_row(
            str(point.tokens),
            _duration(point.seconds),
            _duration(point.baseline_seconds),
            f"{point.baseline_seconds / point.seconds:.2f}x",
            f"{point.roofline_share:.0%}",
            point.floor.bound,
            f"{point.error:.2%}",
            style=None if point.right else "bold red",
        )
    return table


def sweep_json(workload: Workload, sweep: Sequence[Measurement], ceilings: Ceilings, options: dict[str, Any]) -> bytes:
    results = [
        {
            "tokens": point.tokens,
            "seconds": point.seconds,
            "baseline_seconds": point.baseline_seconds,
            "roofline_seconds": point.floor.seconds,
            "bound": point.floor.bound,
            "error": point.error if math.isfinite(point.error) else None,
            "error_limit": point.error_limit,
        }
        for point in sweep
    ]
    about = {"model": workload.name, "layer": workload.describe(), "device": workload.device_name}
    document = about | options | {"torch": torch.__version__, "ceilings": ceilings._asdict(), "results": results}
    return (json.dumps(document, indent=2) + "\n").encode()


def presets_table() -> Table:
    table = Table("preset", "format", box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("experts", "top", "H", "I", "GiB"):
        table.add_column(heading, justify="right")
    for name, preset in PRESETS.items():
        experts = f"{preset.held} of {preset.experts}" if preset.held else preset.experts
        sizes = experts, preset.router.top_k, preset.hidden, preset.intermediate, f"{preset.weight_bytes / 2**30:.1f}"
        table.add_row(name, preset.format, *map(str, sizes))
    return table


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _limits(ceilings: Ceilings) -> str:
    bandwidth, rate = f"{ceilings.bytes_per_second / 1e9:.0f} GB/s", f"{ceilings.flops / 1e12:.3g} TFLOP/s"
    fp8 = "" if ceilings.fp8_flops == ceilings.flops else f", {ceilings.fp8_flops / 1e12:.0f} in FP8"
    return f"{bandwidth}, {rate}{fp8}"
