"""What `batch_invariant=True` costs on the layers of compare.py, and what a batch of ten times the largest costs."""

import sys
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from harness import Graph, capture, compiling, microseconds, sample
from layers import LAYERS, TOKENS, Layer, make_batch, make_layer

import turnout
from turnout import reference, testing
from turnout.convert.prepare import pack
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

META, LARGE = torch.device("meta"), 10 * TOKENS[-1]


def arguments(layer: Layer, tokens: int) -> dict[str, Any]:
    fixed = {"router": layer.router, "experts": layer.experts, "choice_bias": layer.choice_bias}
    return make_batch(layer, tokens, 0.0, tokens)._asdict() | fixed


def calls() -> list[Call]:
    layers = [make_layer(name, TOKENS, META) for name in LAYERS]
    return [
        describe(turnout.moe, **arguments(layer._replace(experts=pack(layer.experts)), tokens), batch_invariant=flag)
        for layer in layers
        for tokens in TOKENS
        for flag in (False, True)
    ]


def checked(layer: Layer, given: dict[str, Any], rows: torch.Tensor, **options: Any) -> Graph:
    graph = capture(partial(turnout.moe, **given, **options))
    some = {name: given[name][rows] for name in ("x", "logits", "x_scale") if given[name] is not None}
    error = float(graph.errors(rows, reference.moe(**given | some | {"experts": layer.experts})).max())
    if not error <= testing.error_limit(layer.experts):
        sys.exit(f"A row is wrong by {error:.2%} at {len(graph.out)} tokens, with {options}")
    return graph


def invariance_costs(name: str) -> list[float]:
    layer, costs = make_layer(name, TOKENS), []
    prepared = layer._replace(experts=turnout.prepare(layer.experts))
    for tokens in TOKENS:
        given, rows = arguments(prepared, tokens), sample(tokens)[:4]
        us = microseconds({str(flag): checked(layer, given, rows, batch_invariant=flag) for flag in (False, True)})
        costs.append(us["True"] / us["False"])
    return costs


def show_large_batch() -> None:
    layer, graphs, peaks = make_layer("qwen3-30b", (TOKENS[-1], LARGE)), {}, {}
    for tokens in (TOKENS[-1], LARGE):
        given = arguments(layer, tokens)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        turnout.moe(**given)
        peaks[tokens] = torch.cuda.max_memory_allocated() - before
        graphs[str(tokens)] = checked(layer, given, sample(tokens))
    for tokens, us in microseconds(graphs).items():
        print(f"qwen3-30b at {tokens} tokens: {us / 1e3:.2f} ms, peak {peaks[int(tokens)] / 2**20:.0f} MiB")


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    with compiling(calls):
        print(torch.cuda.get_device_name())
    print(f"{'batch_invariant, T =':<21}", *(f"{tokens:>6}" for tokens in TOKENS))
    costs = []
    for name in LAYERS:
        costs += invariance_costs(name)
        print(f"{name:<21}", *(f"{cost:>6.2f}" for cost in costs[-len(TOKENS) :]), flush=True)
    print(f"geometric mean {geometric_mean(costs):.3f}")
    show_large_batch()


if __name__ == "__main__":
    main()
