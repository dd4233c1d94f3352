"""What a whole block costs beyond its routed experts: the router's product, and a shared expert of the same size.

The block is `turnout.moe_block`, and the routed experts are `turnout.moe` on ready logits. Both are CUDA graphs with a
cold L2.

- Up to 64 tokens the measure is the excess: the block's added time, less that of reading the added weights at full
  bandwidth. Its target is 5 µs and 1% of the routed experts' time.
- Beyond, it is the ratio of the block's time to (K + 1) / K times the routed experts'. Its target is 1.05.

The exit status is 1 if a row is wrong, or a target is missed.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import mean

import torch
from harness import DEVICE, META, attempt, begin, capture, conclude, sample
from meters import cold_microseconds
from precompile import precompile

import turnout
from turnout import LoadedLayer, Router, reference, testing
from turnout.cli.presets import Preset, random_layer
from turnout.cli.roofline import ceilings_of
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

BLOCKS = {
    "qwen3-next-fp8": Preset("fp8_block", 2048, 512, 512, Router(10)),
    "deepseek-v3-tp8": Preset("fp8_block", 7168, 256, 256, Router(8)),
    "glm-air": Preset("dense", 4096, 1408, 128, Router(8)),
}
TOKENS, FEW, DRAWS = (1, 8, 64, 4096), 64, 3
NEAR_TIE = 1e-4  # logits so close may be ordered otherwise in fp32 than in the oracle's fp64


def make_block(name: str, device: torch.device) -> LoadedLayer:
    preset = BLOCKS[name]
    layer = random_layer(preset, device)
    shared = testing.random_experts(1, preset.hidden, preset.intermediate, format=preset.format, device=device, seed=1)
    return replace(layer, experts=replace(layer.experts, shared=shared))


def make_inputs(block: LoadedLayer, tokens: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows and their logits."""
    x = testing.random_rows(tokens, block.experts.hidden_size, device=block.router_weight.device, seed=seed)
    return x, (x.double() @ block.router_weight.double().T).float()


def calls(names: tuple[str, ...], token_counts: tuple[int, ...]) -> Iterator[Call]:
    for block in (make_block(name, META) for name in names):
        for x, logits in (make_inputs(block, tokens, 0) for tokens in token_counts):
            yield describe(turnout.moe, x, logits, block.router, replace(block.experts, shared=None))
            yield describe(turnout.moe_block, x, block.router_weight, block.router, block.experts)


def measure(block: LoadedLayer, tokens: int) -> tuple[float, float]:
    """The routed experts' time and the block's, in microseconds. Raises if a row of either is wrong."""
    experts, router = {"routed": replace(block.experts, shared=None), "block": block.experts}, block.router
    x, logits = make_inputs(block, tokens, 0)
    routed = partial(turnout.moe, x, logits, router, experts["routed"])
    whole = partial(turnout.moe_block, x, block.router_weight, router, block.experts)
    graphs, times = {"routed": capture(routed), "block": capture(whole)}, []
    for seed in range(100, 100 + DRAWS):
        for tensor, fresh in zip((x, logits), make_inputs(block, tokens, seed), strict=True):
            tensor.copy_(fresh)
        rows = sample(tokens, seed)
        last_chosen, runner_up = logits[rows].topk(router.top_k + 1).values[:, -2:].T
        rows = rows[last_chosen - runner_up > NEAR_TIE]
        for name, graph in graphs.items():
            errors = graph.errors(rows, reference.moe(x[rows], logits[rows], router, experts[name]))
            if (errors > testing.error_limit(experts[name])).any():
                raise AssertionError(f"A row of {name} is wrong by {float(errors.max()):.2%} at {tokens} tokens")
        times.append(cold_microseconds(graphs))
    return mean(us["routed"] for us in times), mean(us["block"] for us in times)


def check(name: str, tokens: int, block: LoadedLayer, bytes_per_second: float) -> bool:
    (routed, whole), top_k = measure(block, tokens), block.router.top_k
    if tokens <= FEW:
        added_bytes = sum(tensor.nbytes for tensor in (block.router_weight, *block.experts.shared.tensors()))
        kind, value, target = "excess us", whole - routed - 1e6 * added_bytes / bytes_per_second, 5 + 0.01 * routed
    else:
        kind, value, target = "ratio", whole / (routed * (top_k + 1) / top_k), 1.05
    times = f"{name:<16}{tokens:>7}{routed:>11.1f}{whole:>10.1f}"
    print(f"{times}{kind:>11}{value:>9.2f}{target:>8.2f}", *["MISSED"] * (value > target))
    return value <= target


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error(f"--tokens: expected positive counts, got {min(args.tokens)}")
    begin()
    precompile(calls, tuple(args.blocks), tuple(args.tokens))
    bytes_per_second, passed = ceilings_of(DEVICE).bytes_per_second, []
    print(f"{'block':<16}{'tokens':>7}{'routed us':>11}{'block us':>10}{'measure':>20}{'target':>8}")
    for name in args.blocks:
        on_block = partial(check, block=make_block(name, DEVICE), bytes_per_second=bytes_per_second)
        passed += [attempt(on_block, name, tokens) for tokens in args.tokens]
    conclude(passed)


if __name__ == "__main__":
    main()
