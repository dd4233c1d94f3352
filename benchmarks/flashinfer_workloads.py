"""FlashInfer-Bench's 19 workloads of the DeepSeek-V3 FP8 layer, through `turnout.compat.flashinfer.run`.

    PYTHONPATH=tests python benchmarks/flashinfer_workloads.py

"Passes" is the share of elements within tolerance of the benchmark's fp32 reference. Times are medians with a cold L2.
The benchmark's own logits are not available, so logits and bias are standard normal, redrawn until there are 0.8 to
1.5 local routes for each token.
"""

from functools import partial

import torch
from harness import DEVICE, attempt, begin, capture, conclude
from meters import cold_microseconds

from support import flashinfer_bench_problem as problem
from turnout.compat import flashinfer

TOKENS = 1, 7, 14, 15, 16, 32, 52, 53, 54, 55, 56, 57, 58, 59, 62, 80, 901, 11948, 14107
TOLERANCES = {"fast": (1, 0.3, 0.9), "high": (0.01, 0.01, 0.95)}  # absolute, relative, and the share that must pass
OFFSET, FACTOR = 64, 2.5


def check(tokens: int, weights: dict[str, torch.Tensor]) -> bool:
    routes, passed = 0, []
    while not 0.8 * tokens <= routes <= 1.5 * tokens:
        tensors = problem.make_tensors(tokens, weights)
        _, ids = problem.deepseek_routing(tensors)
        routes = int(((ids >= OFFSET) & (ids < OFFSET + len(weights["gemm1_weights"]))).sum())
    expected, line = problem.answer(tensors, OFFSET, FACTOR), f"{tokens:>6}{routes:>8}"
    for precision, (atol, rtol, needed) in TOLERANCES.items():
        graph = capture(partial(flashinfer.run, *tensors.values(), OFFSET, FACTOR, precision=precision))
        us = cold_microseconds({precision: graph})[precision]
        share = problem.share_passing(graph.out, expected, atol, rtol)
        line += f"{share:>14.3f}{us:>7.0f}"
        passed.append(share >= needed)
    print(line, *["FAILS"] * (not all(passed)))
    return all(passed)


@torch.inference_mode()
def main() -> None:
    begin()
    torch.manual_seed(0)
    on_weights = partial(check, weights=problem.make_weights(device=DEVICE))
    print("tokens  routes", *(f"{precision:>5}: passes     us" for precision in TOLERANCES))
    conclude([attempt(on_weights, tokens) for tokens in TOKENS])


if __name__ == "__main__":
    main()
