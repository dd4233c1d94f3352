"""Times Turnout's whole layer beside the peers that are installed (see requirements.txt), and checks every result.

Each contender is a CUDA graph, from logits to the summed output, and starts with a cold L2. A time is the mean, over
fresh batches, of the median replay. The lead is the fastest peer's time over Turnout's. A cell is void if a row of
Turnout's is wrong, or if its mean error is over 1.05 times that of the least accurate peer.

Each cell is written as soon as it is measured. A contender that raises or is wrong has no time there, and the exit
status is then 1. The layers compile at once, a process each, and are timed one by one: with less than 80 GB of GPU
memory, name fewer --layers.
"""

import argparse
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import mean

import peers
import report
import runs
import torch
import triton
from harness import Graph, attempt, begin, capture, sample
from layers import GRIDS, Forward, make_batch, make_layer, redraw
from meters import cold_microseconds
from runs import OURS, Facts, Run, Timing
from workers import started

import turnout
from turnout import testing


class Contest:
    """Every contender's graph for each of a layer's token counts."""

    @torch.inference_mode()
    def __init__(self, name: str, args: argparse.Namespace) -> None:
        layer = make_layer(name, args.tokens)
        self._name, self._args, self._layer = name, args, layer.on_ampere() if args.as_sm else layer
        self._batches = {tokens: make_batch(self._layer, tokens, args.skew, 5000) for tokens in args.tokens}
        self._graphs: dict[int, dict[str, Graph]] = {tokens: {} for tokens in args.tokens}
        self._pool = torch.cuda.graph_pool_handle()
        self._broken = [contender for contender in (OURS, *args.peers) if not attempt(self._enter, contender)]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        print(f"{name} is compiled", *(f"without {contender}" for contender in self._broken))

    def _enter(self, contender: str) -> bool:
        if forward := self._ours() if contender == OURS else peers.build(contender, self._layer):
            for tokens in sorted(self._batches, reverse=True):  # so that smaller graphs reuse the pool's memory
                self._graphs[tokens][contender] = capture(partial(forward, self._batches[tokens]), self._pool)
        return True

    def _ours(self) -> Forward:
        layer, backend = self._layer, self._args.backend
        experts = layer.experts if backend == "triton" else turnout.prepare(layer.experts)
        return lambda batch: turnout.moe(**layer.arguments(batch, experts), backend=backend)

    @torch.inference_mode()
    def measure(self, tokens: int) -> list[Timing]:
        layer, batch, graphs, times, errors = self._layer, self._batches[tokens], self._graphs[tokens], [], []
        for draw in range(16 if tokens <= 8 else 3):  # with few tokens, the work depends on the luck of the routing
            seed = 10_000 + 16 * tokens + draw
            redraw(batch, layer, self._args.skew, seed)
            rows = sample(tokens, seed)
            expected = layer.oracle(batch, rows)
            errors.append({name: graph.errors(rows, expected) for name, graph in graphs.items()})
            times.append(cold_microseconds(graphs))

        timings, limit = [], testing.error_limit(layer.experts, precision=layer.precision)
        for name in graphs:
            pooled, us = torch.cat([draw[name] for draw in errors]), round(mean(draw[name] for draw in times), 1)
            # Turnout answers for its worst row, a peer only for its mean.
            if (judged := float(pooled.max() if name == OURS else pooled.mean())) > limit:
                print(f"{name} is WRONG at {tokens} tokens, by {judged:.2%}, in {us} us")
                us = None
            timings.append(Timing(self._name, tokens, name, us, round(float(pooled.mean()), 5)))
        return timings + [Timing(self._name, tokens, name) for name in self._broken if name not in graphs]


def measure_all(args: argparse.Namespace, facts: Facts) -> Run:
    """A process that dies or hangs costs only its own layer."""
    run, starts = Run(facts, []), {name: partial(Contest, name, args) for name in args.layers}
    with started(starts, args.patience) as contests, args.out.open("w", encoding="utf-8") as file:
        runs.write_facts(file, facts)
        for name, contest in contests.items():
            for tokens in args.tokens:
                if timings := contest.ask("measure", tokens):
                    runs.write_timings(file, timings)
                    run.timings.extend(timings)
                    times = ", ".join(f"{each.contender} {each.us or 'FAILED'}" for each in timings)
                    print(f"{name:<23}{tokens:>6}  lead {report.mean_lead(run.cells()[-1:])}  us: {times}")
            contest.stop()
    return run


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the CSV file to write; report.py reads those in benchmarks/results")
    add("--force", action="store_true", help="replace that file if it exists")
    add("--commit", default=subprocess.getoutput("git rev-parse --short HEAD 2>/dev/null"), help="by default, git's")
    add("--grid", choices=GRIDS, default="main", help="the default --layers and --tokens")
    every_layer = [name for grid in GRIDS.values() for name in grid.layers]
    add("--layers", nargs="+", choices=every_layer, metavar="LAYER", help="%(choices)s")
    add("--tokens", nargs="+", type=int)
    add("--peers", nargs="+", choices=peers.PEERS, default=list(peers.PEERS), metavar="PEER", help="%(choices)s")
    add("--skew", type=float, default=0.0, help="deviation of a fixed liking for some experts")
    add("--backend", choices=["triton"], help="in place of the best one, and on weights that are not prepared")
    add("--as-sm", type=int, choices=(80, 86, 89), help="on Hopper, that GPU's PTX beside what vLLM runs on Ampere")
    add("--patience", type=float, default=1200, help="seconds to compile; a layer that takes longer is left out")
    args = parser.parse_args()
    grid = GRIDS[args.grid]
    args.layers, args.tokens = report.unique(args.layers or grid.layers), sorted(set(args.tokens or grid.tokens))
    if args.tokens[0] < 1:
        parser.error(f"--tokens: expected positive counts, got {args.tokens[0]}")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out: expected a file in a folder that exists, got {args.out}")
    if args.out.exists() and not args.force:
        parser.error(f"--out: {args.out} exists; --force replaces it")
    if args.as_sm:
        args.peers = [peer for peer in args.peers if peer in peers.ON_AMPERE]
    if missing := [peer for peer in args.peers if not peers.is_installed(peer)]:
        print(f"Missing or too old, so not measured: {', '.join(missing)}")
        args.peers = [peer for peer in args.peers if peer not in missing]
    if not args.peers:
        parser.error("--peers: none to compare with; see benchmarks/requirements.txt")
    return args


def main() -> None:
    args = arguments()
    begin()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # the weights' scales are not powers of two
    if args.as_sm:
        if torch.cuda.get_device_capability() != (9, 0):
            sys.exit("--as-sm needs a Hopper GPU")
        from support.disguise import disguise

        disguise(args.as_sm)
    versions = ", ".join([f"torch {torch.__version__}", f"triton {triton.__version__}", *peers.versions(args.peers)])
    options = {name: getattr(args, name) for name in ("commit", "grid", "skew", "as_sm", "backend")}
    run = measure_all(args, Facts(gpu=torch.cuda.get_device_name(), versions=versions, **options))

    if cells := run.cells():
        table = report.Table(report.title(run.facts), [run])
        print("", report.caption(table), report.leads(cells), report.overview([table]), sep="\n\n")
    missing = len(args.layers) * len(args.tokens) - sum(not math.isnan(cell.lead) for cell in cells)
    failed = sorted({each.contender for each in run.timings if each.us is None})
    if missing or failed:
        sys.exit(f"Incomplete: {missing} cells have no lead; failed: {', '.join(failed) or 'none'}")


if __name__ == "__main__":
    main()
