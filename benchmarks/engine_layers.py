"""An engine's own MoE layer, router included, without and with the plugin, as CUDA graphs from a cold L2.

    PYTHONPATH=tests python benchmarks/engine_layers.py vllm

The layers are built and loaded as in the plugins' tests. It fails if the plugin's rows miss the oracle, if Turnout's
kernels did not run, or if the plugin takes over 1.03 times as long where the stock layer runs.
"""

import argparse
import json
import os
import statistics
import tempfile
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness import begin, capture, conclude, sample
from layers import with_common_scales
from meters import cold_microseconds
from workers import started

from support import engine_checks
from support.engine_kinds import KINDS, random_experts
from turnout import reference, testing
from turnout.cli.presets import PRESETS
from turnout.integrations.serving import running

DEFAULT_KINDS = "bf16", "fp8", "fp8_channel", "int4", "gptq", "awq", "gpt_oss", "nvfp4"
ROUNDS, SLOWEST = 3, 1.03


class TimedLayer:
    def __init__(self, engine: str, kind: str, token_counts: list[int], plugin: bool) -> None:
        # Only these batches' kernels are needed.
        os.environ["TURNOUT_BACKGROUND"], running.warmup = "0", lambda *_, **__: 0
        store = Path(tempfile.mkdtemp(), "store")
        dist.init_process_group("gloo", init_method=store.as_uri(), rank=0, world_size=1)
        preset = PRESETS["gpt-oss-20b" if kind == "gpt_oss" else "qwen3-30b"]
        sizes, top_k = (preset.experts, preset.hidden, preset.intermediate), preset.router.top_k
        self._experts = random_experts(kind, sizes).map(with_common_scales)
        layer = import_module(f"support.{engine}_layers").Layer(kind, self._experts, top_k=top_k, plugin=plugin)
        self._layer, self._plugin = layer.load(self._experts), plugin
        assert engine_checks.is_ours(layer.routed) == plugin, "the plugin left this layer to its engine"
        # The largest comes first, as a workspace that grew later would leave the earlier graphs pointing at nothing.
        self._batches = {tokens: engine_checks.batch(self._experts, tokens) for tokens in sorted(token_counts)[::-1]}
        self._graphs = {tokens: capture(partial(layer, *batch)) for tokens, batch in self._batches.items()}
        self._errors = {tokens: self._worst_row(tokens) for tokens in token_counts}

    def microseconds(self, tokens: int) -> float:
        return cold_microseconds({"": self._graphs[tokens]})[""]

    def facts(self, tokens: int) -> dict[str, Any]:
        ran = engine_checks.kernels_of(self._graphs[tokens].replay)
        facts = {"error": self._errors[tokens], "kernels": sorted(name[:60] for name in ran)}
        if self._plugin:
            ours = engine_checks.expected_kernels(self._layer, *self._batches[tokens])
            facts["is_right"] = self._errors[tokens] <= testing.error_limit(self._experts) and set() < ours <= ran
        return facts

    @torch.inference_mode()
    def _worst_row(self, tokens: int) -> float:
        (x, logits), rows = self._batches[tokens], sample(tokens)
        expected = reference.moe(x[rows], logits[rows], self._layer.router, self._experts)
        return float(self._graphs[tokens].errors(rows, expected).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=DEFAULT_KINDS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 4096])
    parser.add_argument("--patience", type=float, default=600, help="seconds for the layers to load and compile")
    parser.add_argument("--out", type=Path, help="a JSON file for the results, with each graph's kernels")
    args = parser.parse_args()
    begin()
    print(args.engine, version(args.engine))

    sides = {"stock": False, "plugin": True}
    starts = {
        (kind, side): partial(TimedLayer, args.engine, kind, args.tokens, plugin)
        for kind in args.kinds
        for side, plugin in sides.items()
    }
    cells = [{"kind": kind, "tokens": tokens} for kind in args.kinds for tokens in args.tokens]

    def save() -> None:
        if args.out:
            args.out.write_text(json.dumps({"version": version(args.engine), "cells": cells}, indent=1))

    save()
    with started(starts, args.patience) as layers:
        for cell in cells:
            pair = {side: layers[cell["kind"], side] for side in sides}
            rounds = [[each.ask("microseconds", cell["tokens"]) for each in pair.values()] for _ in range(ROUNDS)]
            for side, times in zip(sides, zip(*rounds, strict=True), strict=True):
                cell[side] = {"failure": pair[side].failure} if None in times else {"us": statistics.median(times)}
            print(cell["kind"], cell["tokens"], *(f"{side} {cell[side].get('us', torch.nan):.1f}" for side in sides))
            save()
        print("\n| weights | tokens | stock µs | plugin µs | ratio | worst rows | |\n|---|---:|---:|---:|---:|---|---|")
        passed = []
        for cell in cells:  # last, as a profiler slows its process for good
            for side in sides:
                cell[side] |= layers[cell["kind"], side].ask("facts", cell["tokens"]) or {}
            passed.append(report(cell))
            save()
    conclude(passed)


def report(cell: dict[str, Any]) -> bool:
    stock, plugin = (cell[side].get("us", torch.nan) for side in ("stock", "plugin"))
    errors = ", ".join(f"{cell[side].get('error', torch.nan):.2%}" for side in ("stock", "plugin"))
    verdict = "FAILED" if not cell["plugin"].get("is_right") else "SLOW" if plugin > SLOWEST * stock else ""
    times = f"{stock:.1f} | {plugin:.1f} | {plugin / stock:.2f}"
    print(f"| {cell['kind']} | {cell['tokens']} | {times} | {errors} | {verdict} |")
    return not verdict


if __name__ == "__main__":
    main()
