"""The oracle against values worked out by hand, and the comparison against results that are wrong."""

import math
from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import Case, Problem
from turnout import Activation, Experts, Router, Routing, Weight, reference, testing

NAN, INF = math.nan, math.inf


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def scalars(*values):
    return torch.tensor(values, dtype=torch.float32)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (Activation(), 8 * sigmoid(8) * -9),
        (Activation("gelu_tanh"), 4 * (1 + math.tanh(math.sqrt(2 / math.pi) * (8 + 0.044715 * 8**3))) * -9),
        (Activation("relu2"), 64 * -9),
        (Activation("gpt_oss"), 7 * sigmoid(1.702 * 7) * (-7 + 1)),
        (Activation(limit=2), 2 * sigmoid(2) * -2),
        (Activation(limit=2, clamp="after"), 2 * -2),
    ],
)
def test_activations(activation, expected):
    experts = Experts(scalars(8, -9).view(1, 2, 1), torch.ones(1, 1, 1), activation=activation)
    routing = Routing(torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, 1))
    assert reference.apply_experts(torch.ones(1, 1), routing, experts).item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("weight_on", "expected"),
    [("output", 0.5 * (3 * 5**2 + 7)), ("intermediate", 3 * 0.5 * 5**2 + 7), ("input", 3 * 3**2 + 7)],
)
def test_where_the_route_weight_goes(weight_on, expected):
    up, down = (Weight(scalars(w).view(1, 1, 1), bias=scalars(b).view(1, 1)) for w, b in ((4, 1), (3, 7)))
    experts = Experts(up, down, layout="up", activation="relu2", weight_on=weight_on)
    routing = Routing(torch.zeros(1, 1, dtype=torch.int32), torch.full((1, 1), 0.5))
    assert reference.apply_experts(torch.ones(1, 1), routing, experts).item() == expected


@pytest.mark.parametrize(
    ("layout", "expected"), [("gate_up", 4 * 5 + 9 * 7), ("up_gate", 25 * 2 + 49 * 3), ("interleaved", 4 * 3 + 25 * 7)]
)
def test_layouts(layout, expected):
    experts = Experts(scalars(2, 3, 5, 7).view(1, 4, 1), torch.ones(1, 1, 2), activation="relu2", layout=layout)
    assert reference.moe(torch.ones(1, 1), torch.zeros(1, 1), Router(1), experts).item() == expected


TWO_GROUPS = {"score": "sigmoid", "num_groups": 2}


@pytest.mark.parametrize("route", [reference.route, turnout.route], ids=["oracle", "torch"])
@pytest.mark.parametrize(
    ("logits", "router", "bias", "ids", "weights"),
    [
        ([1, 3, 3, 3], Router(2), None, [1, 2], [0.5, 0.5]),
        ([-0.0, 0, -1, -1], Router(2), None, [0, 1], [0.5, 0.5]),
        ([0, math.log(3), -INF, 0], Router(1, renormalize=False, scale=2), None, [1], [1.2]),
        ([NAN, -INF, NAN, 0], Router(2), None, [3, 1], [1, 0]),
        ([NAN] * 4, Router(2), None, [0, 1], [NAN, NAN]),
        ([40, 50, 30, 60], Router(2, score="sigmoid"), None, [3, 1], [0.5, 0.5]),
        ([-200] * 4, Router(2, score="sigmoid"), None, [0, 1], [0, 0]),
        ([0, 9, 0, 0], Router(1, score="sqrt_softplus", renormalize=False), [0, 0, 5, 0], [2], [math.log(2) ** 0.5]),
        ([0] * 4, Router(2, **TWO_GROUPS), [-3, -3, -2, -2], [2, 3], [0.5, 0.5]),
        ([0] * 4, Router(1, **TWO_GROUPS), [0.4, -0.4, 0.1, 0.1], [2], [1]),
        ([0] * 4, Router(1, **TWO_GROUPS, group_score="max"), [0.4, -0.4, 0.1, 0.1], [0], [1]),
        ([0, 0, NAN, 5], Router(2, **TWO_GROUPS, group_score="max"), None, [3, 2], [NAN, NAN]),
    ],
)
def test_routing_rules(route, logits, router, bias, ids, weights):
    routing = route(scalars(*logits)[None], router, choice_bias=bias and scalars(*bias))
    assert routing.expert_ids[0].tolist() == ids
    assert routing.weights[0].tolist() == pytest.approx(weights, nan_ok=True, rel=1e-6)


@pytest.mark.parametrize("route", [reference.route, turnout.route], ids=["oracle", "torch"])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_given_ids_out_of_range_weigh_nothing(route, score):
    ids = torch.tensor([[2, 4, 0], [-1, 2**32, 9]])
    routing = route(torch.zeros(2, 4), Router(3, score=score), expert_ids=ids, expert_scale=scalars(1, 2, 3, 4))
    assert routing.expert_ids.tolist() == [[2, -1, 0], [-1, -1, -1]]
    assert routing.weights.tolist() == [[1.5, 0, 0.5], [0, 0, 0]]


@pytest.mark.parametrize("format", ["dense", "fp8_block"])
def test_the_comparison_catches_wrong_results(format):
    problem = Problem(Case(format, format), torch.device("cpu"))
    good = problem.run()
    problem.check(good)
    routing = turnout.route(problem.logits, problem.router)
    routing.expert_ids[4, 0] = -1
    zeroed_row, one_nan = good.clone(), good.clone()
    zeroed_row[20], one_nan[3, 5] = 0, NAN
    swapped = turnout.moe(*problem.args[:3], replace(problem.experts, layout="up_gate"))
    for wrong in (zeroed_row, one_nan, swapped, problem.apply(routing)):
        with pytest.raises(AssertionError, match="rows are off"):
            problem.check(wrong)


def test_a_row_that_should_be_zero_must_be_exactly_zero():
    actual = torch.tensor([[0.0, -0.0], [1e-30, 0.0]])
    assert testing.row_errors(actual, torch.zeros(2, 2)).tolist() == [0, INF]
