"""rounding="deepseek_v4" against that model's steps, written out one by one."""

import pytest
import torch
import torch.nn.functional as F

import turnout
from support.cases import DEEPSEEK_V4, FP32, Case, Problem, plain
from turnout import Activation, Experts, Routing, Weight, testing
from turnout.convert.prepare import pack
from turnout.dispatch.selection import GLUON

LIMIT = 10
OPTIONS = {"layout": "pair", "activation": Activation(limit=LIMIT), "rounding": "deepseek_v4"}


def gate(logits, bias, table_ids):
    scores = F.softplus(logits).sqrt()
    ids = (scores + bias).topk(DEEPSEEK_V4.top_k).indices if table_ids is None else table_ids
    weights = scores.gather(1, ids)
    return ids, weights / weights.sum(1, keepdim=True) * DEEPSEEK_V4.scale


def expert(x, experts, index, route_weight):
    w1, w3, w2 = (turnout.dequantize(weight, dtype=torch.float64)[index] for weight in (*experts.gate_up, experts.down))
    gate = (w1 @ x.double()).bfloat16().float()
    up = (w3 @ x.double()).bfloat16().float()
    gate = gate.clamp(max=LIMIT)
    up = up.clamp(-LIMIT, LIMIT)
    hidden = (F.silu(gate) * up * route_weight).bfloat16()
    return (w2 @ hidden.double()).bfloat16()


def block(x, ids, weights, experts):
    y = torch.zeros_like(x, dtype=FP32)
    for token, chosen in enumerate(ids.tolist()):
        for slot in sorted(range(len(chosen)), key=chosen.__getitem__):
            y[token] += expert(x[token], experts, chosen[slot], weights[token, slot])
        if experts.shared is not None:
            y[token] += expert(x[token], experts.shared, 0, 1.0)
    return y.bfloat16()


def v4_problem(backend, device, tokens, shared=None):
    prepared, options = plain("mxfp4", backend).prepared, {"precision": "high"}
    case = Case("v4", "mxfp4", router=DEEPSEEK_V4, experts=OPTIONS, gain=6, shared=shared, options=options)
    problem = Problem(case, device, backend, tokens)
    problem.experts = pack(problem.original) if prepared else problem.original
    return problem


@pytest.mark.parametrize("tokens", [2, 21])
@pytest.mark.parametrize("by_table", [False, True])
def test_routed_experts_round_where_the_model_does(tokens, by_table, backend, device):
    problem = v4_problem(backend, device, tokens)
    bias = 0.1 * testing.random_rows(1, 6, dtype=FP32, device=device)[0]
    table = testing.random_rows(tokens, 6, dtype=FP32, device=device).argsort(1)[:, :3] if by_table else None
    expected = block(problem.x, *gate(problem.logits, bias, table), problem.original)

    actual = problem.run(expert_ids=table) if by_table else problem.run(choice_bias=bias)
    testing.assert_rows_close(actual, expected, limit=0.004)
    # Only the order of fp32 sums differs, which flips a few roundings. Leave out a rounding and under 65% agree.
    assert (actual == expected).float().mean() > 0.8


def test_with_an_fp8_shared_expert(backend, device):
    problem = v4_problem(backend, device, 21, shared={"size": 128, "format": "fp8_block", **OPTIONS})
    expected = block(problem.x, *gate(problem.logits, 0, None), problem.original)
    actual = problem.run()
    testing.assert_rows_close(actual, expected)
    if backend == "torch":  # the kernels' FP8 products are not exact enough to round the same way each time
        assert (actual == expected).float().mean() > 0.8


@pytest.mark.parametrize("tokens", [1, 21])
def test_experts_are_added_in_ascending_id(tokens, backend, device):
    """Experts 0, 1 and 2 give 2^40 v, -2^40 v and v. Only a sum that takes expert 2 last keeps v."""
    problem = v4_problem(backend, device, tokens)

    def all_alike(weight):
        data, scale = (tensor[:1].repeat(6, 1, 1) for tensor in (weight.data, weight.scale))
        return Weight(data, "mxfp4", scale=scale)

    pair, down = tuple(map(all_alike, problem.original.gate_up)), all_alike(problem.original.down)
    experts = Experts(pair, down, activation=OPTIONS["activation"], rounding="deepseek_v4")
    problem.experts = pack(experts) if backend in GLUON else experts

    def apply(ids, weights):
        ids, weights = torch.tensor([ids] * tokens, dtype=torch.int32), torch.tensor([weights] * tokens)
        return problem.apply(Routing(ids.to(device), weights.to(device)))

    v = apply([2, -1, -1], [1.0, 0.0, 0.0])
    assert v.any()
    assert torch.equal(apply([2, 0, 1], [1.0, 2.0**40, -(2.0**40)]), v)
    assert torch.equal(apply([1, 1, 1], [2.0**40, -(2.0**40), 1.0]), v)  # equal ids go in slot order
    assert not apply([1, 1, 1], [1.0, 2.0**40, -(2.0**40)]).any()
