import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import turnout
from support.plain_block import plain_block
from turnout import Placement, Router, Routing, testing
from turnout.nn import MoE, add_lora


def flops(run):
    """Of the forward pass, and of the backward pass."""
    with FlopCounterMode(display=False) as counter:
        y = run()
        forward = counter.get_total_flops()
        if y.requires_grad:
            y.sum().backward()
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("x_trains", [True, False])
@pytest.mark.parametrize("trained", ["", "gate.", "down_proj", "gate_up_proj", "adapter", "proj.b", "nothing"])
def test_they_match_a_plain_block(trained, x_trains):
    layer = MoE(64, 48, 4, Router(2), shared_size=32, choice_bias=True)
    if trained in ("adapter", "proj.b"):
        add_lora(layer, 4)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(trained in name)
    x = testing.random_rows(12, 64, dtype=torch.float32).requires_grad_(x_trains)
    expected = flops(lambda: plain_block(layer, x)[0])
    assert flops(lambda: layer(x)) == flops(lambda: layer(x, return_stats=True)[0]) == expected
    with torch.device("meta"):
        assert flops(lambda: layer.to_empty(device="meta")(torch.empty(12, 64, requires_grad=x_trains))) == expected


def test_only_routes_that_have_an_expert_here_count():
    share = testing.random_experts(2, 64, 32, format="mxfp4", placement=Placement(total=8, offset=2))
    x, per_route = testing.random_rows(5, 64).requires_grad_(), 2 * 3 * 64 * 32
    ids, ends = torch.tensor([[2, 3], [0, 3], [7, -1], [1, 2], [4, 5]]), torch.tensor([1, 3], dtype=torch.int32)
    assert flops(lambda: turnout.apply_experts(x, Routing(ids, torch.ones(5, 2)), share)) == (4 * per_route,) * 2
    assert flops(lambda: turnout.grouped_experts(x, share, ends=ends)) == (3 * per_route,) * 2
    for rows, routes in (3, {"ends": ends}), (2, {"routes": ids}), (2, {"routes": turnout.plan(ids, 2)}):
        assert flops(lambda: turnout.grouped_mm(x, share.gate_up, **routes)) == (rows * 2 * 64 * 64,) * 2  # noqa: B023


@pytest.mark.slow
@pytest.mark.parametrize("modules", ["turnout, torch.utils.flop_counter", "torch.utils.flop_counter, turnout"])
def test_in_either_order_of_imports(modules):
    code = f"""import {modules}
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    turnout.nn.MoE(8, 4, 2, turnout.Router(1))(torch.ones(3, 8))
print(counter.get_total_flops())"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 2 * 3 * (8 * 2 + 3 * 8 * 4)
