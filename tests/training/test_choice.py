"""The backward pass uses the choice of experts that the forward pass made."""

from contextlib import nullcontext

import pytest
import torch

import turnout
from support.cases import Case
from support.gradients import Training, gradients

UPDATES = {
    "data": (lambda bias: bias.data.neg_(), nullcontext),
    "in place": (torch.Tensor.neg_, nullcontext),
    "under hooks": (torch.Tensor.neg_, lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)),
}


def in_two_steps(problem):
    routing = turnout.route(problem.logits, problem.router, **problem.tensors, backend=problem.backend)
    return turnout.apply_experts(problem.x, routing, problem.experts, backend=problem.backend)


WAYS = {
    "moe": Training.run,
    "recomputed": lambda problem: problem.run(max_scratch_bytes=2**30),
    "route": in_two_steps,
    "compiled": lambda problem: torch.compile(Training.run, backend="aot_eager", fullgraph=True)(problem),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("way", WAYS)
def test_a_balancing_step_before_the_backward_pass_changes_nothing(way, update, device):
    problem = Training(Case("bf16", router=turnout.Router(2, score="sigmoid"), inputs=("choice_bias",)), device)
    leaves, (change, context) = problem.leaves, UPDATES[update]
    expected = gradients(WAYS[way](problem), leaves)
    with context():
        out = WAYS[way](problem)
    change(problem.tensors["choice_bias"])
    actual = gradients(out, leaves)
    assert all(torch.equal(actual[name], expected[name]) for name in leaves)
    assert not torch.equal(problem.run(), out), "the update must be one that changes the choice"
