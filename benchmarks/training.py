"""A forward and backward pass through Qwen3-30B's experts: all weights in bf16, and LoRA over frozen quantised ones.

Times are medians of eager steps that follow each other. The peak includes the gradients, but not the weights.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import qwen3
import torch
from harness import DEVICE, begin, conclude
from layers import QWEN3
from meters import MIB, in_turns, peak_bytes, step_milliseconds

import turnout
from turnout import Experts, Lora, Routing, Weight, reference, testing

RANK, ROUNDS, GRADIENT_LIMIT = 16, 5, 0.02
STOCK = "transformers"


class Side(NamedTuple):
    forward: Callable[[torch.Tensor, Routing], torch.Tensor]
    experts: Experts  # for the oracle
    parameters: list[torch.Tensor]


class Inputs(NamedTuple):
    x: torch.Tensor
    routing: Routing
    upstream: torch.Tensor


def stock() -> Side:
    module = qwen3.build(qwen3.STOCK, num_hidden_layers=1, vocab_size=64).model.layers[0].mlp.experts
    parameters = [module.gate_up_proj, module.down_proj]
    return Side(lambda x, routing: module(x, routing.expert_ids, routing.weights), Experts(*parameters), parameters)


def with_lora(weight: Weight) -> Weight:
    experts, outputs, inputs = weight.shape
    a, b = (
        testing.random_weight(experts, *shape, dtype=torch.float32, device=DEVICE).data
        for shape in ((RANK, inputs), (outputs, RANK))
    )
    return replace(weight, lora=Lora(a, b, 0.5))


def ours(format: str) -> Side:
    sizes = QWEN3.experts, QWEN3.hidden, QWEN3.intermediate
    experts = turnout.prepare(testing.random_experts(*sizes, format=format, device=DEVICE))
    if experts.down.is_quantized:
        experts = experts.map(with_lora)
    weights = experts.gate_up, experts.down
    parameters = [tensor for each in weights for tensor in ((each.lora.a, each.lora.b) if each.lora else (each.data,))]
    parameters = [tensor.requires_grad_() for tensor in parameters]
    return Side(partial(turnout.apply_experts, experts=experts), experts, parameters)


def make_inputs(tokens: int) -> Inputs:
    logits = testing.random_rows(tokens, QWEN3.experts, dtype=torch.float32, device=DEVICE, seed=1)
    top, ids = logits.topk(QWEN3.router.top_k)
    x, upstream = (testing.random_rows(tokens, QWEN3.hidden, device=DEVICE, seed=seed) for seed in (2, 3))
    return Inputs(x.requires_grad_(), Routing(ids, top.softmax(1).bfloat16().requires_grad_()), upstream)


def step(side: Side, inputs: Inputs) -> tuple[torch.Tensor, ...]:
    x, routing, upstream = inputs
    return torch.autograd.grad(side.forward(x, routing), [x, routing.weights, *side.parameters], upstream)


def kept_bytes(side: Side, inputs: Inputs) -> int:
    """For the backward pass."""
    before = torch.cuda.memory_allocated()
    out = side.forward(inputs.x, inputs.routing)
    return torch.cuda.memory_allocated() - before - out.nbytes


def worst_error(side: Side, inputs: Inputs) -> float:
    """Among the gradients of the last expert's parameters, and of the last tokens."""
    (x, routing, upstream), (of_x, _, *of_parameters) = inputs, step(side, inputs)
    ids, weights, last = routing.expert_ids, routing.weights, slice(-4, None)
    out = reference.apply_experts(x, Routing(ids.where(ids == QWEN3.experts - 1, -1), weights), side.experts)
    expected = torch.autograd.grad(out, side.parameters, upstream.double())
    pairs = [(a[-1:].flatten(1), b[-1:].flatten(1)) for a, b in zip(of_parameters, expected, strict=True)]
    out = reference.apply_experts(x[last], Routing(ids[last], weights[last]), side.experts)
    pairs.append((of_x[last], torch.autograd.grad(out, x, upstream[last].double())[0][last]))
    return max(float(testing.row_errors(*pair).max()) for pair in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    tokens = parser.parse_args().tokens
    begin()
    inputs = make_inputs(tokens)
    sides = {STOCK: stock(), "bf16": ours("dense"), "FP8, LoRA": ours("fp8_block"), "MXFP4, LoRA": ours("mxfp4")}
    errors = {name: worst_error(side, inputs) for name, side in sides.items()}
    steps = {name: partial(step, side, inputs) for name, side in sides.items()}
    times = in_turns({name: partial(step_milliseconds, run) for name, run in steps.items()}, ROUNDS)
    print(f"{f'{tokens} tokens':<14}{'ms':>7}{'kept MiB':>10}{'peak MiB':>10}{'worst gradient':>16}")
    for name, side in sides.items():
        kept, peak = kept_bytes(side, inputs), peak_bytes(steps[name])
        print(f"{name:<14}{times[name]:>7.2f}{kept // MIB:>10}{peak // MIB:>10}{errors[name]:>16.2%}")
    conclude([error <= GRADIENT_LIMIT for name, error in errors.items() if name != STOCK])


if __name__ == "__main__":
    main()
