"""Hostile logits, through `route` and through the whole layer, whose kernels route for themselves."""

from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import FP32, Case, Problem, plain
from turnout import Router, reference, testing

NAN, INF = torch.nan, torch.inf
GROUPED = {"score": "sigmoid", "num_groups": 2}


def check(logits, router, backend, device, bias=None):
    """Returns the routing. With up to 4 tokens the Hopper backend streams, so the batch is also run in parts."""
    logits, options = logits.to(device), {} if bias is None else {"choice_bias": bias.to(device)}
    actual, expected = (
        turnout.route(logits, router, backend=backend, **options),
        reference.route(logits, router, **options),
    )
    assert actual.expert_ids.tolist() == expected.expert_ids.tolist()
    torch.testing.assert_close(actual.weights.double(), expected.weights, rtol=1e-5, atol=1e-30)

    if device.type == "cuda" or backend == "torch":  # the interpreter takes seconds for each expert
        problem = Problem(Case("bf16", sizes=(logits.shape[1], 256, 128)), device, tokens=len(logits))
        x, experts = problem.x, problem.experts
        wanted = reference.apply_experts(x, actual, experts)
        for rows in (slice(None), slice(1)):
            out = turnout.moe(x[rows], logits[rows], router, experts, backend=backend, **options)
            testing.assert_rows_close(out, wanted[rows])
    return actual


@pytest.mark.parametrize("tokens", [2, pytest.param(9, marks=pytest.mark.compiled)])
@pytest.mark.parametrize("experts", [6, 8])
def test_a_row_of_nan_or_infinite_logits_gets_distinct_experts_and_spoils_no_other(experts, tokens, backend, device):
    sizes = (experts, 256, 128) if device.type == "cuda" else (experts, 32, 16)
    problem = Problem(Case("bf16", sizes=sizes), device, backend, tokens)
    others, clean = torch.arange(tokens, device=device) != 1, problem.run()
    problem.check(clean)
    for value in (NAN, INF, -INF):
        problem.logits[1] = value
        assert turnout.route(problem.logits, problem.router, backend=backend).expert_ids[1].tolist() == [0, 1]
        assert torch.equal(problem.run()[others], clean[others])

    problem.draw(tokens)
    problem.logits[1, problem.logits[1].argmax()] = NAN  # which then ranks last
    problem.check(problem.run())


def test_only_a_kept_group_can_win(backend, device):
    bias = torch.tensor([-2.0] * 4 + [-3.0] * 4)
    assert check(torch.zeros(5, 8), Router(2, **GROUPED), backend, device, bias).expert_ids.tolist() == [[0, 1]] * 5


def test_a_group_is_ranked_by_its_best_two(backend, device):
    logits = torch.tensor([[0.9, 0.1, 0.05, 0.05, 0.6, 0.6, 0.05, 0.05]] * 5).logit()
    assert check(logits, Router(2, **GROUPED), backend, device, torch.zeros(8)).expert_ids.tolist() == [[4, 5]] * 5


def test_every_logit_is_negative(backend, device):
    logits = testing.random_rows(5, 256, dtype=FP32) - 10
    assert check(logits, Router(8), backend, device).expert_ids.tolist() == logits.topk(8).indices.tolist()


@pytest.mark.parametrize(("logit", "total"), [(-200.0, 0.0), (-50.0, 0.1337)])
def test_sigmoids_that_underflow_are_renormalised_as_deepseek_does(logit, total, backend, device):
    weights = check(torch.full((5, 8), logit), Router(8, score="sigmoid"), backend, device).weights
    assert weights.sum(1).tolist() == pytest.approx([total] * 5, rel=1e-3)


def test_bf16_logits_with_an_fp32_bias_and_no_renormalising(backend, device):
    logits, bias = testing.random_rows(5, 8), 0.1 * testing.random_rows(1, 8, dtype=FP32, seed=1)[0]
    assert (check(logits, Router(2, renormalize=False), backend, device, bias).weights.sum(1) < 0.99).all()


@pytest.mark.parametrize(("top_k", "experts"), [(6, 40), (33, 40), (40, 40)])
def test_top_k_need_not_be_a_small_power_of_two(top_k, experts, backend, device):
    check(testing.random_rows(5, experts, dtype=FP32), Router(top_k), backend, device)


@pytest.mark.gpu
def test_the_most_experts_all_chosen(backend, device):
    logits = testing.random_rows(2, 1024, dtype=FP32, device=device)
    problem = Problem(replace(plain("dense", backend), sizes=(1024, 64, 64), router=Router(1024)), device, backend, 2)
    problem.logits = logits
    problem.check(problem.run())
