"""Updating a quantised rollout model: `load_state_dict` of bf16 weights into Qwen3-30B-A3B's prepared experts.

Times are wall-clock, with the GPU's work. A CUDA graph that was captured before must then give the bits of a model
that was quantised from the new weights.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import Any

import torch
import transformers
from harness import DEVICE, ROUNDS, capture
from model import SIZES, milliseconds

import turnout
from turnout import testing
from turnout.formats import QUANTIZED
from turnout.integrations.transformers import quantize_experts

LAYERS, TOKENS = 2, 8


def build(seed: int) -> Any:
    torch.manual_seed(seed)
    config = transformers.Qwen3MoeConfig(**SIZES | {"num_hidden_layers": LAYERS, "vocab_size": 256})
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()


def run_experts(model: Any, *inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([layer.mlp.experts(*inputs) for layer in model.model.layers])


def measure(format: str) -> bool:
    rollout, policy = build(0), build(1)
    quantize_experts(rollout, format)
    logits = testing.random_rows(TOKENS, SIZES["num_experts"], device=DEVICE)
    routing = turnout.route(logits, turnout.Router(SIZES["num_experts_per_tok"]))
    inputs = testing.random_rows(TOKENS, SIZES["hidden_size"], device=DEVICE), routing.expert_ids, routing.weights
    graph = capture(partial(run_experts, rollout, *inputs))
    graph.replay()
    before, update = graph.out.clone(), partial(rollout.load_state_dict, policy.state_dict())
    times = [milliseconds(update) / LAYERS for _ in range(1 + ROUNDS)][1:]  # the first one compiles
    graph.replay()

    quantize_experts(policy, format)
    is_right = torch.equal(graph.out, run_experts(policy, *inputs)) and not torch.equal(graph.out, before)
    held = rollout.model.layers[0].mlp.experts.as_experts().down.format
    verdict = "the new model's" if is_right else "WRONG"
    print(f"{held:<14}{statistics.median(times):>12.2f}{max(times):>9.2f}   {verdict}", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=QUANTIZED, default=["mxfp4"])
    formats = parser.parse_args().formats
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}\n{'format':<14}{'ms a layer':>12}{'slowest':>9}   the old graph's output")
    with torch.no_grad():
        sys.exit(not all([measure(format) for format in formats]))


if __name__ == "__main__":
    main()
