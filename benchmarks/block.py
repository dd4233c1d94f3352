"""What a whole block costs beyond its routed experts: the router's product, and a shared expert of the same size.

The block is `turnout.moe_block`, and the routed experts are `turnout.moe` on ready logits. Both are CUDA graphs with a
cold L2. "Excess" is the block's added time, less that of reading the added weights at full bandwidth: the measure for
few tokens. "Ratio" is the block's time over (K + 1) / K times the routed experts': the measure for many.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from harness import DEVICE, capture, compiling, microseconds, sample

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
TOKENS, DRAWS = (1, 8, 64, 4096), 3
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


class Calls(NamedTuple):
    """What to compile. Unlike a `partial`, it equals its copies, so each worker of `compiling` lists them once."""

    blocks: tuple[str, ...]
    token_counts: tuple[int, ...]

    def __call__(self) -> list[Call]:
        calls = []
        for block in (make_block(name, torch.device("meta")) for name in self.blocks):
            for x, logits in (make_inputs(block, tokens, 0) for tokens in self.token_counts):
                calls.append(describe(turnout.moe, x, logits, block.router, replace(block.experts, shared=None)))
                calls.append(describe(turnout.moe_block, x, block.router_weight, block.router, block.experts))
        return calls


def measure(block: LoadedLayer, tokens: int) -> tuple[float, float]:
    """The routed experts' time and the block's, in microseconds. Exits if a row of either is wrong."""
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
                sys.exit(f"A row of {name} is wrong by {float(errors.max()):.2%} at {tokens} tokens")
        times.append(microseconds(graphs))
    return mean(us["routed"] for us in times), mean(us["block"] for us in times)


def show(name: str, token_counts: list[int]) -> None:
    block = make_block(name, DEVICE)
    added_bytes = sum(tensor.nbytes for tensor in (block.router_weight, *block.experts.shared.tensors()))
    reading, top_k = 1e6 * added_bytes / ceilings_of(DEVICE).bytes_per_second, block.router.top_k
    for tokens in token_counts:
        routed, whole = measure(block, tokens)
        excess, ratio = whole - routed - reading, whole / (routed * (top_k + 1) / top_k)
        print(f"{name:<16}{tokens:>7}{routed:>11.1f}{whole:>10.1f}{excess:>11.1f}{ratio:>7.2f}", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error(f"--tokens: expected positive counts, got {min(args.tokens)}")
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    with compiling(Calls(tuple(args.blocks), tuple(args.tokens))):
        print(torch.cuda.get_device_name())
    print(f"{'block':<16}{'tokens':>7}{'routed us':>11}{'block us':>10}{'excess us':>11}{'ratio':>7}")
    for name in args.blocks:
        show(name, args.tokens)


if __name__ == "__main__":
    main()
