"""What `batch_invariant=True` costs on the main grid, and what a batch of ten times its largest costs."""

import sys
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from harness import META, Graph, begin, capture, sample
from layers import LAYERS, TOKENS, Batch, Layer, make_batch, make_layer
from meters import MIB, cold_microseconds, peak_bytes
from precompile import precompile

import turnout
from turnout import Experts, testing
from turnout.convert.prepare import pack
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

LARGE = 10 * TOKENS[-1]


def calls() -> Iterator[Call]:
    for layer in (make_layer(name, TOKENS, META) for name in LAYERS):
        for given in (layer.arguments(make_batch(layer, tokens), pack(layer.experts)) for tokens in TOKENS):
            yield from (describe(turnout.moe, **given, batch_invariant=flag) for flag in (False, True))


def checked(layer: Layer, batch: Batch, prepared: Experts, rows: torch.Tensor, **options: Any) -> Graph:
    graph = capture(partial(turnout.moe, **layer.arguments(batch, prepared), **options))
    if (error := float(graph.errors(rows, layer.oracle(batch, rows)).max())) > testing.error_limit(layer.experts):
        sys.exit(f"A row is wrong by {error:.2%} at {len(graph.out)} tokens, with {options}")
    return graph


def invariance_costs(name: str) -> list[float]:
    layer, costs = make_layer(name, TOKENS), []
    prepared = turnout.prepare(layer.experts)
    for tokens in TOKENS:
        graph = partial(checked, layer, make_batch(layer, tokens, seed=tokens), prepared, sample(tokens)[:4])
        us = cold_microseconds({flag: graph(batch_invariant=flag) for flag in (False, True)})
        costs.append(us[True] / us[False])
    return costs


def show_large_batch() -> None:
    layer, graphs, peaks = make_layer("qwen3-30b", (TOKENS[-1], LARGE)), {}, {}
    for tokens in layer.token_counts:
        batch = make_batch(layer, tokens, seed=tokens)
        peaks[tokens] = peak_bytes(partial(turnout.moe, **layer.arguments(batch, layer.experts)))
        graphs[tokens] = checked(layer, batch, layer.experts, sample(tokens))
    for tokens, us in cold_microseconds(graphs).items():
        print(f"qwen3-30b at {tokens} tokens: {us / 1e3:.2f} ms, peak {peaks[tokens] / MIB:.0f} MiB")


@torch.inference_mode()
def main() -> None:
    begin()
    precompile(calls)
    print(f"{'batch_invariant, T =':<21}", *(f"{tokens:>6}" for tokens in TOKENS))
    costs = []
    for name in LAYERS:
        costs += invariance_costs(name)
        print(f"{name:<21}", *(f"{cost:>6.2f}" for cost in costs[-len(TOKENS) :]))
    print(f"geometric mean {geometric_mean(costs):.3f}")
    show_large_batch()


if __name__ == "__main__":
    main()
