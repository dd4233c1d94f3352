"""Updating a quantised rollout model: `load_state_dict` of bf16 weights into Qwen3-30B-A3B's prepared experts.

Times are wall-clock, with the GPU's work. A CUDA graph that was captured before must then give the bits of a model
that was quantised from the new weights.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import qwen3
import torch
from harness import DEVICE, attempt, begin, capture, conclude
from layers import QWEN3
from meters import ROUNDS, wall_milliseconds

import turnout
from turnout import testing
from turnout.formats import QUANTIZED
from turnout.integrations.transformers import quantize_experts

LAYERS, TOKENS = 2, 8


def run_experts(model: Any, *inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([layer.mlp.experts(*inputs) for layer in model.model.layers])


def measure(format: str) -> bool:
    build = partial(qwen3.build, qwen3.STOCK, num_hidden_layers=LAYERS, vocab_size=256)
    rollout, policy = build(format, seed=0).eval(), build(seed=1).eval()
    logits = testing.random_rows(TOKENS, QWEN3.experts, device=DEVICE)
    routing = turnout.route(logits, QWEN3.router)
    inputs = testing.random_rows(TOKENS, QWEN3.hidden, device=DEVICE), routing.expert_ids, routing.weights
    graph = capture(partial(run_experts, rollout, *inputs))
    graph.replay()
    before, update = graph.out.clone(), partial(rollout.load_state_dict, policy.state_dict())
    times = [wall_milliseconds(update) / LAYERS for _ in range(1 + ROUNDS)][1:]  # the first one compiles
    graph.replay()

    quantize_experts(policy, format)
    is_right = torch.equal(graph.out, run_experts(policy, *inputs)) and not torch.equal(graph.out, before)
    held = rollout.model.layers[0].mlp.experts.as_experts().down.format
    verdict = "the new model's" if is_right else "WRONG"
    print(f"{held:<14}{statistics.median(times):>12.2f}{max(times):>9.2f}   {verdict}")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=QUANTIZED, default=["mxfp4"])
    formats = parser.parse_args().formats
    begin()
    print(f"{'format':<14}{'ms a layer':>12}{'slowest':>9}   the old graph's output")
    with torch.no_grad():
        conclude([attempt(measure, format) for format in formats])


if __name__ == "__main__":
    main()
