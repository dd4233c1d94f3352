"""Qwen3-30B-A3B with random weights and 8 layers in transformers, with its default experts and with Turnout's.

Times are wall-clock. The two take turns, and each figure is the median of its turns.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import qwen3
import torch
import transformers
from harness import DEVICE, attempt, begin, conclude
from meters import in_turns, wall_milliseconds

SIDES = qwen3.STOCK, "turnout"  # while it decodes, `generate` swaps grouped_mm for batched_mm
TOKENS, PROMPT, NEW = 4096, 16, 24


def forward(model: Any, ids: torch.Tensor) -> float:
    with torch.no_grad():
        return wall_milliseconds(lambda: model.eval()(ids, use_cache=False), 3)


def training_step(model: Any, ids: torch.Tensor, repeats: int) -> float:
    """Among several steps the host can run ahead of the GPU. A single one starts with the GPU waiting for it."""

    def step() -> None:
        model(ids, labels=ids).loss.backward()
        model.zero_grad()

    model.train()
    return wall_milliseconds(step, repeats)


def decoding(model: Any, ids: torch.Tensor, **options: Any) -> float:
    """Of a token: the difference between a long and a short answer."""
    generate = partial(model.eval().generate, ids[:, :PROMPT], do_sample=False, pad_token_id=0, **options)
    long, short = (wall_milliseconds(partial(generate, max_new_tokens=n, min_new_tokens=n)) for n in (NEW + 2, 2))
    return (long - short) / NEW


def show(name: str, part: Callable[..., float], model: Any, ids: torch.Tensor) -> bool:
    def milliseconds(side: str) -> float:
        model.set_experts_implementation(side)
        return part(model, ids)

    timers = {side: partial(milliseconds, side) for side in SIDES}
    in_turns(timers, 1)  # compiles
    stock, ours = in_turns(timers).values()
    print(f"{name:<10}{stock:>9.2f}{ours:>9.2f}{stock / ours:>7.2f}")
    return True


def main() -> None:
    config = transformers.CompileConfig(fullgraph=True)
    compiled = partial(decoding, cache_implementation="static", compile_config=config, max_cache_len=PROMPT + NEW + 2)
    steps = {"training": partial(training_step, repeats=6), "one-step": partial(training_step, repeats=1)}
    parts = {"forward": forward, **steps, "decoding": decoding, "compiled": compiled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().parts
    begin()
    model = qwen3.build(qwen3.STOCK)
    ids = torch.randint(model.config.vocab_size, (1, TOKENS), device=DEVICE)
    print(f"{'ms':<10}{'stock':>9}{'Turnout':>9}{'ratio':>7}")
    conclude([attempt(show, name, parts[name], model, ids) for name in chosen])


if __name__ == "__main__":
    main()
