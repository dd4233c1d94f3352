"""One expert-parallel rank's training step on Qwen3-30B: `grouped_experts` beside three `torch._grouped_mm` calls.

Times are medians of eager steps that follow each other.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from harness import DEVICE, begin
from layers import QWEN3
from meters import in_turns, step_milliseconds

import turnout
from turnout import Experts, testing

LOCAL_EXPERTS, ROWS_EACH, ROUNDS, REPEATS = 16, 4096, 5, 10
Batches = list[tuple[int, torch.Tensor]]


def fused(x: torch.Tensor, ends: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return turnout.grouped_experts(x, Experts(gate_up, down), ends=ends)


def three_products(x: torch.Tensor, ends: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    gate, up = (torch._grouped_mm(x, each.mT, offs=ends) for each in weights[:2])
    return torch._grouped_mm(torch.nn.functional.silu(gate) * up, weights[2].mT, offs=ends)


def draw_batches(count: int) -> Batches:
    """Row counts that all differ, with their ends. An expert's rows are a multiple of 8, as PyTorch's kernels like."""
    generator, batches = torch.Generator().manual_seed(0), dict[int, torch.Tensor]()
    while len(batches) < count:
        eighths = torch.randint(ROWS_EACH // 8 * 7 // 8, ROWS_EACH // 8 * 9 // 8, (LOCAL_EXPERTS,), generator=generator)
        batches[8 * int(eighths.sum())] = (8 * eighths).cumsum(0, dtype=torch.int32).to(DEVICE)
    return list(batches.items())


def main() -> None:
    begin()
    batches, hidden, intermediate = draw_batches(ROUNDS * (REPEATS + 1) + 1), QWEN3.hidden, QWEN3.intermediate
    x, upstream = (testing.random_rows(max(rows for rows, _ in batches), hidden, device=DEVICE, seed=n) for n in (2, 3))
    gate_up = testing.random_weight(LOCAL_EXPERTS, 2 * intermediate, hidden, device=DEVICE).data
    down = testing.random_weight(LOCAL_EXPERTS, hidden, intermediate, device=DEVICE, seed=1).data
    held = {fused: (gate_up, down), three_products: (*(each.contiguous() for each in gate_up.chunk(2, 1)), down)}

    def step(experts: Callable[..., torch.Tensor], rows: int, ends: torch.Tensor) -> tuple[torch.Tensor, ...]:
        own, *weights = (each.detach().requires_grad_() for each in (x[:rows], *held[experts]))
        out = experts(own, ends, *weights)
        return out.detach(), *torch.autograd.grad(out, [own, *weights], upstream[:rows])

    def timer(experts: Callable[..., torch.Tensor], drawn: Batches) -> Callable[[], float]:
        coming = cycle(drawn)
        return partial(step_milliseconds, lambda: step(experts, *next(coming)), REPEATS)

    out, of_x, of_gate, of_up, of_down = step(three_products, *batches[0])
    pairs = zip(step(fused, *batches[0]), (out, of_x, torch.cat((of_gate, of_up), 1), of_down), strict=True)
    difference = max(float(testing.row_errors(ours.flatten(1), theirs.flatten(1)).max()) for ours, theirs in pairs)
    print(f"{LOCAL_EXPERTS} experts, about {LOCAL_EXPERTS * ROWS_EACH} rows")
    print(f"Outputs and gradients differ from PyTorch's by at most {difference:.2%}")
    print(f"{'row count':<14}{'Turnout ms':>12}{'PyTorch ms':>12}{'lead':>7}")
    for name, drawn in ("new each step", batches[1:]), ("repeated", batches[:1]):
        ours, theirs = in_turns({experts: timer(experts, drawn) for experts in held}, ROUNDS).values()
        print(f"{name:<14}{ours:>12.2f}{theirs:>12.2f}{theirs / ours:>7.2f}")
    sys.exit(difference > 0.02)


if __name__ == "__main__":
    main()
