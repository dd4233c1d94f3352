"""A forward and backward pass through Qwen3-30B's experts: all weights in bf16, and LoRA over frozen quantised ones.

Times are medians of eager steps that follow each other, so the host's time counts where the GPU has to wait for it.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from harness import DEVICE

import turnout
from turnout import Experts, Lora, Routing, Weight, reference, testing

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 128, 2048, 768, 8
STEPS = {"bf16": ("dense", 0), "FP8, LoRA": ("fp8_block", 16), "MXFP4, LoRA": ("mxfp4", 16)}
ROUNDS, REPEATS, MIB = 5, 10, 2**20


class Step(NamedTuple):
    x: torch.Tensor
    routing: Routing
    experts: Experts
    upstream: torch.Tensor
    parameters: list[torch.Tensor]

    def forward(self) -> torch.Tensor:
        return turnout.apply_experts(self.x, self.routing, self.experts)

    def run(self) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(self.forward(), [self.x, self.routing.weights, *self.parameters], self.upstream)


def with_lora(weight: Weight, rank: int) -> Weight:
    _, outputs, inputs = weight.shape
    a, b = (
        testing.random_weight(EXPERTS, *shape, dtype=torch.float32, device=DEVICE).data
        for shape in ((rank, inputs), (outputs, rank))
    )
    return replace(weight, lora=Lora(a, b, 0.5))


def make_step(format: str, rank: int, tokens: int) -> Step:
    experts = turnout.prepare(testing.random_experts(EXPERTS, HIDDEN, INTERMEDIATE, format=format, device=DEVICE))
    assert isinstance(experts.gate_up, Weight)
    weights = [with_lora(each, rank) if rank else each for each in (experts.gate_up, experts.down)]
    parameters = [tensor for each in weights for tensor in ((each.lora.a, each.lora.b) if each.lora else (each.data,))]
    top, ids = testing.random_rows(tokens, EXPERTS, dtype=torch.float32, device=DEVICE, seed=1).topk(TOP_K)
    x, upstream = (testing.random_rows(tokens, HIDDEN, device=DEVICE, seed=seed) for seed in (2, 3))
    routing = Routing(ids, top.softmax(1).bfloat16())
    for tensor in (x, routing.weights, *parameters):
        tensor.requires_grad_()
    return Step(x, routing, Experts(*weights), upstream, parameters)


def milliseconds(run: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events))


def memory(step: Step) -> tuple[int, int]:
    """What is kept for the backward pass, and the step's peak, which includes the gradients but not the weights."""
    before = torch.cuda.memory_allocated()
    out = step.forward()
    kept = torch.cuda.memory_allocated() - before - out.nbytes
    del out
    torch.cuda.reset_peak_memory_stats()
    step.run()
    return kept, torch.cuda.max_memory_allocated() - before


def worst_error(step: Step) -> float:
    """Among the gradients of the last expert's parameters, and of the last tokens."""
    of_x, _, *of_parameters = step.run()
    ids, weights, last = step.routing.expert_ids, step.routing.weights, slice(-4, None)
    out = reference.apply_experts(step.x, Routing(ids.where(ids == EXPERTS - 1, -1), weights), step.experts)
    expected = torch.autograd.grad(out, step.parameters, step.upstream.double())
    pairs = [(a[-1:].flatten(1), b[-1:].flatten(1)) for a, b in zip(of_parameters, expected, strict=True)]
    out = reference.apply_experts(step.x[last], Routing(ids[last], weights[last]), step.experts)
    pairs.append((of_x[last], torch.autograd.grad(out, step.x, step.upstream[last].double())[0][last]))
    return max(float(testing.row_errors(*pair).max()) for pair in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    tokens = parser.parse_args().tokens
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    steps = {name: make_step(*kind, tokens) for name, kind in STEPS.items()}
    errors = {name: worst_error(step) for name, step in steps.items()}
    rounds = [{name: milliseconds(step.run) for name, step in steps.items()} for _ in range(ROUNDS)]
    print(f"{torch.cuda.get_device_name()}, {tokens} tokens")
    print(f"{'weights':<14}{'ms':>7}{'kept MiB':>10}{'peak MiB':>10}{'worst gradient':>16}")
    for name, step in steps.items():
        time, (kept, peak) = statistics.median(each[name] for each in rounds), memory(step)
        print(f"{name:<14}{time:>7.2f}{kept // MIB:>10}{peak // MIB:>10}{errors[name]:>16.2%}")
    sys.exit(not all(error <= 0.02 for error in errors.values()))


if __name__ == "__main__":
    main()
