"""The host time of an eager call of each kind of module, with and without its checks for hooks and missing experts.

The layer is small, so that the GPU never holds the host up. The two sides take turns.
"""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import qwen3
import torch
from harness import DEVICE, begin
from meters import wall_milliseconds

import turnout
from turnout.integrations.transformers import quantize_experts

CHECKS = (
    "turnout.nn.moe.is_watched",
    "turnout.nn.experts.check_routes",
    "turnout.nn.experts.refuse_hooks",
    "turnout.nn.experts.has_call_hooks",
    "turnout.integrations.transformers.check_routes",
    "turnout.integrations.transformers.experts.refuse_hooks_on_activation",
    "turnout.integrations.transformers.replacement.refuse_hooks_on_activation",
)
HIDDEN, EXPERTS, CALLS, ROUNDS = 256, 8, 200, 15


def calls() -> dict[str, Callable[[], object]]:
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": HIDDEN, "num_experts": EXPERTS, "num_experts_per_tok": 2}
    model = qwen3.build(num_hidden_layers=1, vocab_size=64, **sizes).model
    with DEVICE:
        layer = turnout.nn.MoE(HIDDEN, HIDDEN, EXPERTS, turnout.Router(2), dtype=torch.bfloat16)
        x = torch.randn(1, HIDDEN, dtype=torch.bfloat16)
        inputs = x, torch.tensor([[0, 1]]), torch.ones(1, 2, dtype=torch.bfloat16)
    dense = model.layers[0].mlp.experts
    quantize_experts(model, "mxfp4")
    return {
        "nn.MoE": partial(layer, x),
        "transformers, bf16": partial(dense, *inputs),
        "transformers, MXFP4": partial(model.layers[0].mlp.experts, *inputs),
    }


def microseconds(call: Callable[[], object], skipped: tuple[str, ...]) -> float:
    with ExitStack() as stack:
        for name in skipped:
            stack.enter_context(patch(name, lambda *args: None))
        return 1e3 * wall_milliseconds(call, CALLS)


def main() -> None:
    begin()
    torch.set_grad_enabled(False)
    print(f"{'us a call':<22}{'checked':>9}{'without':>9}{'its spread':>12}")
    for name, call in calls().items():
        call()  # compiles
        checked, without = zip(
            *[(microseconds(call, ()), microseconds(call, CHECKS)) for _ in range(ROUNDS)], strict=True
        )
        medians = f"{statistics.median(checked):>9.1f}{statistics.median(without):>9.1f}"
        print(f"{name:<22}{medians}{statistics.stdev(without):>12.1f}")


if __name__ == "__main__":
    main()
