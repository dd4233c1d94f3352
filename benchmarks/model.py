"""Qwen3-30B-A3B with random weights and 8 layers in transformers, with its default experts and with Turnout's.

Times are wall-clock. The two take turns, and each figure is the median of its turns.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from turnout.integrations.transformers import register

SIZES = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 8,
}
SIDES = "grouped_mm", "turnout"  # while it decodes, `generate` swaps grouped_mm for batched_mm
TOKENS, PROMPT, NEW, ROUNDS = 4096, 16, 24, 7


def milliseconds(run: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / repeats


def forward(model: Any, ids: torch.Tensor) -> float:
    with torch.no_grad():
        return milliseconds(lambda: model.eval()(ids, use_cache=False), 3)


def training_step(model: Any, ids: torch.Tensor, repeats: int) -> float:
    """Among several steps the host can run ahead of the GPU. A single one starts with the GPU waiting for it."""

    def step() -> None:
        model(ids, labels=ids).loss.backward()
        model.zero_grad()

    model.train()
    return milliseconds(step, repeats)


def decoding(model: Any, ids: torch.Tensor, **options: Any) -> float:
    """Of a token: the difference between a long and a short answer."""
    generate = partial(model.eval().generate, ids[:, :PROMPT], do_sample=False, pad_token_id=0, **options)
    long, short = (milliseconds(partial(generate, max_new_tokens=n, min_new_tokens=n)) for n in (NEW + 2, 2))
    return (long - short) / NEW


def main() -> None:
    config = transformers.CompileConfig(fullgraph=True)
    compiled = partial(decoding, cache_implementation="static", compile_config=config, max_cache_len=PROMPT + NEW + 2)
    steps = {"training": partial(training_step, repeats=6), "one-step": partial(training_step, repeats=1)}
    parts = {"forward": forward, **steps, "decoding": decoding, "compiled": compiled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().parts
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")

    register()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3MoeConfig(**SIZES), dtype="bfloat16")
        ids = torch.randint(SIZES["vocab_size"], (1, TOKENS))
    print(f"{torch.cuda.get_device_name()}\n{'ms':<10}{'stock':>9}{'Turnout':>9}{'ratio':>7}")
    for name in chosen:
        times: dict[str, list[float]] = {side: [] for side in SIDES}
        for side in SIDES * (1 + ROUNDS):
            model.set_experts_implementation(side)
            times[side].append(parts[name](model, ids))
        stock, ours = (statistics.median(times[side][1:]) for side in SIDES)  # the first turn compiles
        print(f"{name:<10}{stock:>9.2f}{ours:>9.2f}{stock / ours:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
