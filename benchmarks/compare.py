"""Times Turnout's whole layer beside the peers that are installed (see requirements.txt), and checks every result.

Each contender is a CUDA graph, from logits to the summed output, and starts with a cold L2. A time is the mean, over
fresh batches, of the median replay. The lead is the fastest peer's time over Turnout's. A cell has no lead if a row
of Turnout's is wrong, or if its mean error is over 1.05 times that of the least accurate peer.

A contender that raises or is wrong is listed under "failed" and left out, and the exit status is then 1. The layers
compile at once, a process each, and are timed one by one: with less than 80 GB of GPU memory, name fewer --layers.
"""

import argparse
import json
import multiprocessing
import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import torch
from harness import DEVICE, Graph, capture, microseconds, sample
from layers import GRIDS, Batch, Forward, Layer, make_batch, make_layer
from peers import PEERS, build, is_installed

import turnout
from turnout import reference, testing
from turnout.cli.roofline import Ceilings, ceilings_of, floor_of

OURS = "*turnout"
Row = dict[str, Any]


def contender(name: str, layer: Layer) -> Forward | None:
    if name != OURS:
        return build(name, layer)
    fixed = {"router": layer.router, "experts": turnout.prepare(layer.experts), "choice_bias": layer.choice_bias}
    return lambda batch: turnout.moe(**batch._asdict(), **fixed, precision=layer.precision)


def measure(layer: Layer, batch: Batch, graphs: dict[str, Graph], skew: float, ceilings: Ceilings) -> Row:
    """One cell. `batch` is what the graphs read."""
    tokens, experts = len(batch.x), layer.experts
    row_bytes = batch.x[0].nbytes + batch.logits[0].nbytes + 2 * experts.hidden_size
    floors, times, errors = [], [], []
    for draw in range(16 if tokens <= 8 else 3):  # with few tokens, the work depends on the luck of the routing
        seed = 10_000 + 16 * tokens + draw
        for tensor, fresh in zip(batch, make_batch(layer, tokens, skew, seed), strict=True):
            if tensor is not None:
                tensor.copy_(fresh)
        routing, rows = reference.route(batch.logits, layer.router, choice_bias=layer.choice_bias), sample(tokens, seed)
        sampled = turnout.Routing(routing.expert_ids[rows], routing.weights[rows])
        x_scale = None if batch.x_scale is None else batch.x_scale[rows]
        expected = reference.apply_experts(batch.x[rows], sampled, experts, x_scale=x_scale)
        errors.append({name: graph.errors(rows, expected) for name, graph in graphs.items()})
        floors.append(floor_of(experts, routing.expert_ids, row_bytes, ceilings, layer.precision).seconds)
        times.append(microseconds(graphs))

    pooled = {name: torch.cat([draw[name] for draw in errors]) for name in graphs}
    # Turnout answers for its worst row, a peer only for its mean.
    judged = {name: float(each.max() if name == OURS else each.mean()) for name, each in pooled.items()}
    limit = testing.error_limit(experts, precision=layer.precision)
    wrong = {name: error for name, error in judged.items() if error > limit}
    for name, error in wrong.items():
        print(f"{name} is WRONG at {tokens} tokens, by {error:.2%}", flush=True)
    right = [name for name in graphs if name not in wrong]
    return {
        "floor_us": round(1e6 * mean(floors), 1),
        "us": {name: round(mean(draw[name] for draw in times), 1) for name in right},
        "error": {name: round(float(pooled[name].mean()), 5) for name in right},
        "failed": list(wrong),
    }


def lead(row: Row) -> float | None:
    peers = row["us"].keys() - {OURS}
    if OURS not in row["us"] or not peers or row["error"][OURS] > 1.05 * max(row["error"][name] for name in peers):
        return None
    return round(min(row["us"][name] for name in peers) / row["us"][OURS], 3)


@torch.inference_mode()
def run_layer(problem: str, args: argparse.Namespace, parent: Connection) -> None:
    """Captures every graph, waits until the GPU is its own, then sends a row for each token count."""
    layer, pool = make_layer(problem, args.tokens), torch.cuda.graph_pool_handle()
    batches = {tokens: make_batch(layer, tokens, args.skew, 5000) for tokens in args.tokens}
    graphs: dict[int, dict[str, Graph]] = {tokens: {} for tokens in batches}
    broken = []
    for name in (OURS, *args.peers):
        try:
            if forward := contender(name, layer):
                for tokens in sorted(batches, reverse=True):  # so that smaller graphs reuse the pool's memory
                    graphs[tokens][name] = capture(partial(forward, batches[tokens]), pool)
        except Exception:
            broken.append(name)
            print(f"{name} FAILED on {problem}:\n{traceback.format_exc(-3)[-1000:]}", flush=True)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    print(f"{problem} is compiled", flush=True)
    parent.send("ready")
    parent.recv()

    card, ceilings = torch.cuda.get_device_name(), ceilings_of(DEVICE)
    for tokens, batch in batches.items():
        row = {"card": card, "problem": problem, "tokens": tokens, "skew": args.skew}
        row |= measure(layer, batch, graphs[tokens], args.skew, ceilings)
        row["failed"] += [name for name in broken if name not in graphs[tokens]]
        parent.send(row | {"lead": lead(row)})


def run_all(args: argparse.Namespace) -> list[Row]:
    """A process that dies closes its pipe, and costs only its own layer."""
    context, started, ready, rows = multiprocessing.get_context("spawn"), [], [], []
    for problem in args.layers:
        here, there = context.Pipe()
        context.Process(target=run_layer, args=(problem, args, there), daemon=True).start()
        there.close()
        started.append(here)
    for child in started:
        with suppress(EOFError):
            child.recv()
            ready.append(child)
    for child in ready:
        with suppress(EOFError, ConnectionError):
            child.send("your turn")
            for _ in args.tokens:
                rows.append(child.recv())
                args.out.write_text("[\n" + ",\n".join(json.dumps(row) for row in rows) + "\n]\n")
                print(summary(rows[-1]), flush=True)
    return rows


def summary(row: Row) -> str:
    times = [f"{name} {us:.1f}" for name, us in row["us"].items()] + [f"{name} FAILED" for name in row["failed"]]
    shown = f"{row['lead']:.2f}" if row["lead"] else "none"
    return f"{row['problem']:<23}{row['tokens']:>6}  lead {shown}  us: {', '.join(times)}"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write, for report.py")
    parser.add_argument("--grid", choices=GRIDS, default="main", help="the default --layers and --tokens")
    every_layer = [name for grid in GRIDS.values() for name in grid.layers]
    parser.add_argument("--layers", nargs="+", choices=every_layer, metavar="LAYER", help="%(choices)s")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), metavar="PEER", help="%(choices)s")
    parser.add_argument("--skew", type=float, default=0.0, help="deviation of a fixed liking for some experts")
    args = parser.parse_args()
    grid = GRIDS[args.grid]
    args.layers, args.tokens = args.layers or grid.layers, sorted(set(args.tokens or grid.tokens))
    if args.tokens[0] < 1:
        parser.error(f"--tokens: expected positive counts, got {args.tokens[0]}")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out: expected a file in a folder that exists, got {args.out}")
    if missing := [peer for peer in args.peers if not is_installed(peer)]:
        print(f"Missing or too old, so not measured: {', '.join(missing)}")
        args.peers = [peer for peer in args.peers if peer not in missing]
    if not args.peers:
        parser.error("no peer to compare with; see benchmarks/requirements.txt")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    return args


def main() -> None:
    args = arguments()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # the weights' scales are not powers of two
    rows, cells = run_all(args), len(args.layers) * len(args.tokens)
    if leads := [row["lead"] for row in rows if row["lead"]]:
        print(
            f"\nLead in {len(leads)} of {cells} cells: geometric mean {geometric_mean(leads):.3f}, worst {min(leads)}"
        )
    failed = sorted({name for row in rows for name in row["failed"]})
    if failed or len(leads) < cells:
        sys.exit(f"Incomplete: {cells - len(leads)} cells have no lead; failed: {', '.join(failed) or 'none'}")


if __name__ == "__main__":
    main()
