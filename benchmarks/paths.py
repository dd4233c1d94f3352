"""Whether the Gluon backend chooses the faster of its two paths, streamed or tiled, on seeded random layers.

Both are CUDA graphs with a cold L2, and a time is the mean over fresh batches. Of 2 to 32 tokens, only the counts that
the streamed kernels can hold are tried: at the others there is no choice. The exit status is 1 if a row is wrong, or
if the chosen path is more than 3% behind the other.
"""

import argparse
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import mean
from unittest.mock import patch

import torch
from harness import META, attempt, begin, capture, conclude, sample
from layers import Layer, make_batch, make_layer, redraw
from meters import GIB, cold_microseconds
from precompile import precompile

import turnout
from turnout import Experts, Router, testing
from turnout.backends.common import replay
from turnout.backends.common.padding import power_of_two
from turnout.backends.gluon import paths, streamed
from turnout.backends.gluon.streamed import mainloop
from turnout.cli.presets import Preset
from turnout.convert.prepare import pack
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

FORMATS = ("dense", "fp8_block", "mxfp4", "int4", "nvfp4")
PATHS, TOKENS, DRAWS, MOST_BEHIND, MOST_BYTES = ("streamed", "tiled"), (2, 3, 4, 6, 8, 16, 32), 4, 0.03, 8 * GIB


def presets(count: int, seed: int) -> list[Preset]:
    generator, found = random.Random(seed), []
    while len(found) < count:
        hidden, intermediate = 512 * generator.randint(2, 14), 128 * generator.randint(2, 24)
        experts, top_k = generator.choice((16, 32, 64, 128, 256, 384)), generator.choice((2, 4, 6, 8, 10))
        preset = Preset(FORMATS[len(found) % len(FORMATS)], hidden, intermediate, experts, Router(top_k))
        if preset.weight_bytes <= MOST_BYTES:
            found.append(preset)
    return found


def token_counts(preset: Preset) -> list[int]:
    most = min(mainloop.TOKENS.value, streamed.MOST_ROUTES // power_of_two(preset.router.top_k))
    return [tokens for tokens in TOKENS if tokens <= most]


@contextmanager
def forced(path: str) -> Iterator[None]:
    """With launch scripts of its own, as a script remembers its path."""
    scripts = replay._Library()
    with patch.object(paths, "is_streamed", lambda *_: path == "streamed"), patch.object(replay, "_LIBRARY", scripts):
        yield


def calls(count: int, seed: int) -> Iterator[Call]:
    for layer in (make_layer(preset, token_counts(preset), META) for preset in presets(count, seed)):
        for path in PATHS:
            with forced(path):
                for tokens in layer.token_counts:
                    yield describe(turnout.moe, **layer.arguments(make_batch(layer, tokens), pack(layer.experts)))


def check(name: str, tokens: int, layer: Layer, prepared: Experts) -> bool:
    batch, graphs, kernels, times = make_batch(layer, tokens), {}, {}, []
    arguments = layer.arguments(batch, prepared)
    for path in PATHS:
        with forced(path):
            graphs[path] = capture(partial(turnout.moe, **arguments))
            kernels[turnout.explain(**arguments).kernels] = path
    assert len(kernels) == len(PATHS), f"both paths ran {kernels}"
    for seed in range(1, 1 + DRAWS):
        redraw(batch, layer, 0.0, seed)
        expected = layer.oracle(batch, rows := sample(tokens))
        for path, graph in graphs.items():
            error = float(graph.errors(rows, expected).max())
            assert error <= testing.error_limit(layer.experts), f"a row of the {path} path is wrong by {error:.2%}"
        times.append(cold_microseconds(graphs))
    us = {path: mean(each[path] for each in times) for path in PATHS}
    chosen = kernels[turnout.explain(**arguments).kernels]
    behind = us[chosen] / min(us.values()) - 1
    line = f"{name}{tokens:>7}{us['streamed']:>13.1f}{us['tiled']:>10.1f}{chosen:>10}{behind:>8.1%}"
    print(line, *["MISSED"] * (behind > MOST_BEHIND))
    return behind <= MOST_BEHIND


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=15, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    args, passed = parser.parse_args(), []
    if args.layers < 1:
        parser.error(f"--layers: expected a positive count, got {args.layers}")
    begin()
    precompile(calls, args.layers, args.seed)
    print(f"{'format':<10}{'H':>6}{'I':>6}{'E':>5}{'K':>4} tokens  streamed us  tiled us    chosen  behind")
    for preset in presets(args.layers, args.seed):
        name = "{:<10}{:>6}{:>6}{:>5}{:>4}".format(*preset[:4], preset.router.top_k)
        layer = make_layer(preset, token_counts(preset))
        on_layer = partial(check, layer=layer, prepared=turnout.prepare(layer.experts))
        passed += [attempt(on_layer, name, tokens) for tokens in layer.token_counts]
    conclude(passed)


if __name__ == "__main__":
    main()
