"""A forward and backward pass through Qwen3-30B's experts: all weights in bf16, and LoRA over frozen quantised ones.

With --sorted-rows, one expert-parallel rank's step: `grouped_experts` beside three `torch._grouped_mm` calls.
Times are medians of eager steps that follow each other, so the host's time counts where the GPU has to wait for it.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, pairwise
from typing import NamedTuple

import torch
from harness import DEVICE

import turnout
from turnout import Experts, Lora, Routing, Weight, reference, testing

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 128, 2048, 768, 8
STEPS = {"bf16": ("dense", 0), "FP8, LoRA": ("fp8_block", 16), "MXFP4, LoRA": ("mxfp4", 16)}
LOCAL_EXPERTS, ROWS_EACH = 16, 4096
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


def fused(x: torch.Tensor, ends: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return turnout.grouped_experts(x, Experts(gate_up, down), ends=ends)


def three_products(x: torch.Tensor, ends: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    gate, up = (torch._grouped_mm(x, each.mT, offs=ends) for each in weights[:2])
    return torch._grouped_mm(torch.nn.functional.silu(gate) * up, weights[2].mT, offs=ends)


def draw_batches(count: int) -> list[tuple[int, torch.Tensor]]:
    """Row counts that all differ, with their ends. An expert's rows are a multiple of 8, as PyTorch's kernels like."""
    generator, batches = torch.Generator().manual_seed(0), dict[int, torch.Tensor]()
    while len(batches) < count:
        eighths = torch.randint(ROWS_EACH // 8 * 7 // 8, ROWS_EACH // 8 * 9 // 8, (LOCAL_EXPERTS,), generator=generator)
        batches[8 * int(eighths.sum())] = (8 * eighths).cumsum(0, dtype=torch.int32).to(DEVICE)
    return list(batches.items())


def sorted_rows() -> bool:
    batches = draw_batches(ROUNDS * (REPEATS + 1) + 1)
    x, upstream = (testing.random_rows(max(rows for rows, _ in batches), HIDDEN, device=DEVICE, seed=n) for n in (2, 3))
    gate_up = testing.random_weight(LOCAL_EXPERTS, 2 * INTERMEDIATE, HIDDEN, device=DEVICE).data
    down = testing.random_weight(LOCAL_EXPERTS, HIDDEN, INTERMEDIATE, device=DEVICE, seed=1).data
    held = {fused: (gate_up, down), three_products: (*(each.contiguous() for each in gate_up.chunk(2, 1)), down)}

    def step(experts: Callable[..., torch.Tensor], rows: int, ends: torch.Tensor) -> tuple[torch.Tensor, ...]:
        own, *weights = (each.detach().requires_grad_() for each in (x[:rows], *held[experts]))
        out = experts(own, ends, *weights)
        return out.detach(), *torch.autograd.grad(out, [own, *weights], upstream[:rows])

    def timer(experts: Callable[..., torch.Tensor], drawn: list[tuple[int, torch.Tensor]]) -> Callable[[], float]:
        coming = cycle(drawn)
        return lambda: milliseconds(lambda: step(experts, *next(coming)))

    out, of_x, of_gate, of_up, of_down = step(three_products, *batches[0])
    pairs = zip(step(fused, *batches[0]), (out, of_x, torch.cat((of_gate, of_up), 1), of_down), strict=True)
    difference = max(float(testing.row_errors(ours.flatten(1), theirs.flatten(1)).max()) for ours, theirs in pairs)
    print(f"{torch.cuda.get_device_name()}, {LOCAL_EXPERTS} experts, about {LOCAL_EXPERTS * ROWS_EACH} rows")
    print(f"{'row count':<14}{'Turnout ms':>12}{'PyTorch ms':>12}{'lead':>7}")
    for name, drawn in ("new each step", batches[1:]), ("repeated", batches[:1]):
        timers = [timer(experts, drawn) for experts in held]
        ours, theirs = map(statistics.median, zip(*[[run() for run in timers] for _ in range(ROUNDS)], strict=True))
        print(f"{name:<14}{ours:>12.2f}{theirs:>12.2f}{theirs / ours:>7.2f}")
    print(f"Outputs and gradients differ from PyTorch's by at most {difference:.2%}")
    return difference <= 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--sorted-rows", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    if arguments.sorted_rows:
        sys.exit(not sorted_rows())
    tokens = arguments.tokens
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
