"""The host's time for an eager call: with a new token count beside a repeated one, and at 1 and 8 tokens.

Each figure is a median, of calls that begin on an idle GPU.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, repeat

import torch
from harness import DEVICE, META, begin
from layers import LAYERS, QWEN3, make_batch, make_layer
from meters import in_turns
from precompile import precompile

import turnout
from turnout import testing
from turnout.convert.prepare import pack
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

FEW, MANY, ROWS_EACH = (1, 8), range(3100, 4096), 500
ROUNDS, CALLS = 10, 20


def microseconds(runs: Iterable[Callable[[], object]], count: int) -> float:
    times = []
    for run in islice(runs, count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def show_new_counts() -> None:
    experts, usual = testing.random_experts(QWEN3.experts, QWEN3.hidden, QWEN3.intermediate, device=DEVICE), MANY.stop
    ends = torch.arange(1, QWEN3.experts + 1, dtype=torch.int32, device=DEVICE) * ROWS_EACH
    more_rows = QWEN3.experts * ROWS_EACH - MANY.start  # so that every count covers the ends
    x = testing.random_rows(more_rows + usual, QWEN3.hidden, device=DEVICE)
    logits = testing.random_rows(usual, QWEN3.experts, device=DEVICE)
    leaves = [each.data.clone().requires_grad_() for each in (experts.gate_up, experts.down)]
    trained = turnout.Experts(*leaves)

    def inference(count: int) -> torch.Tensor:
        return turnout.moe(x[:count], logits[:count], QWEN3.router, experts)

    def training(count: int) -> object:
        return torch.autograd.grad(turnout.moe(x[:count], logits[:count], QWEN3.router, trained), leaves, x[:count])

    def sorted_rows(count: int) -> object:
        gate, up = turnout.grouped_mm(x[: more_rows + count], leaves[0], ends=ends).chunk(2, 1)
        out = turnout.grouped_mm(torch.nn.functional.silu(gate) * up, leaves[1], ends=ends)
        return torch.autograd.grad(out, leaves, x[: len(out)])

    print(f"{'us, on qwen3-30b':<26}{'repeated':>10}{'new count':>11}{'ratio':>7}")
    counts = random.Random(0).sample(MANY, ROUNDS * CALLS)
    for call in inference, training, sorted_rows:
        call(usual)
        runs = {"repeated": repeat(partial(call, usual)), "new": iter([partial(call, count) for count in counts])}
        repeated, new = in_turns({name: partial(microseconds, runs[name], CALLS) for name in runs}, ROUNDS).values()
        print(f"{call.__name__.replace('_', ' '):<26}{repeated:>10.0f}{new:>11.0f}{new / repeated:>7.2f}")


def calls() -> Iterator[Call]:
    for layer in (make_layer(name, FEW, META) for name in LAYERS):
        for tokens in FEW:
            yield describe(turnout.moe, **layer.arguments(make_batch(layer, tokens), pack(layer.experts)))


def show_few_tokens() -> None:
    print(f"{'us, at T =':<26}", *(f"{tokens:>6}" for tokens in FEW))
    for name in LAYERS:
        layer = make_layer(name, FEW)
        experts = turnout.prepare(layer.experts)
        runs = [partial(turnout.moe, **layer.arguments(make_batch(layer, tokens), experts)) for tokens in FEW]
        print(f"{name:<26}", *(f"{microseconds(repeat(run), 60):>6.0f}" for run in runs))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    begin()
    os.environ["TURNOUT_BACKGROUND"] = "0"  # its compilers would take the cores while the host is timed
    precompile(calls)
    show_few_tokens()
    show_new_counts()


if __name__ == "__main__":
    main()
