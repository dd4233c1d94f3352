"""The routing and alignment drop-ins beside the originals that vLLM 0.26 ships, as CUDA graphs with a cold L2.

The eager time is that of calls that follow each other, which is mostly the host's.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from harness import DEVICE, attempt, begin, capture, conclude
from meters import cold_microseconds, in_turns, wall_milliseconds
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size as their_alignment
from vllm.utils.import_utils import import_triton_kernels

from turnout import testing
from turnout.compat.triton_kernels import routing
from turnout.compat.vllm import moe_align_block_size

EXPERTS, TOKENS, BLOCK, EAGER_CALLS = (128, 8), (1, 256, 16384), 64, 20


def routings(logits: torch.Tensor) -> list[Callable[[], torch.Tensor]]:
    """Turnout's and the original. Each gives a result on which the two must agree."""
    import_triton_kernels()
    theirs = import_module("triton_kernels.routing").routing
    return [lambda function=function: function(logits, 4)[0].expt_hist for function in (routing, theirs)]


def alignments(logits: torch.Tensor) -> list[Callable[[], torch.Tensor]]:
    arguments = logits.topk(8).indices.int(), BLOCK, logits.shape[1]
    return [lambda function=function: function(*arguments)[2] for function in (moe_align_block_size, their_alignment)]


def check(pair: Callable[[torch.Tensor], list[Callable[[], torch.Tensor]]], experts: int, tokens: int) -> bool:
    calls = dict(enumerate(pair(testing.random_rows(tokens, experts, device=DEVICE))))
    graphs = {side: capture(call) for side, call in calls.items()}
    us = cold_microseconds(graphs)
    eager = in_turns({side: partial(wall_milliseconds, call, EAGER_CALLS) for side, call in calls.items()})
    agree = torch.equal(graphs[0].out, graphs[1].out)
    times = f"{us[0]:>10.1f}{us[1]:>10.1f}{1e3 * eager[0]:>10.0f}{1e3 * eager[1]:>10.0f}"
    print(f"{pair.__name__:<11}{experts:>8}{tokens:>7}{times}", *["DIFFER"] * (not agree))
    return agree


@torch.inference_mode()
def main() -> None:
    begin()
    print(f"{'us':<11} experts tokens     graph  original     eager  original")
    pairs = routings, alignments
    conclude([attempt(check, pair, experts, tokens) for pair in pairs for experts in EXPERTS for tokens in TOKENS])


if __name__ == "__main__":
    main()
