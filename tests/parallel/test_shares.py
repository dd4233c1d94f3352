"""The shares of a layer with a shared expert add up to the layer, in every form in which they can be called."""

from dataclasses import replace

import pytest
import torch

import turnout
from support.gradients import LIMIT
from support.tiny_models import HIDDEN, LAYER, build
from turnout import nn, reference, testing
from turnout.parallel import Share, shard

SPLITS = ("experts", "intermediate")


@pytest.fixture(scope="module", params=[True, False], ids=["by-expert", "stacked"])
def folder(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen2_moe")
    build("qwen2_moe").save_pretrained(path, save_original_format=request.param)
    return path


def exact(layer, x):
    logits, gate = (x.double() @ weight.double().T for weight in (layer.router_weight, layer.shared_gate[None]))
    return reference.moe(x, logits.float(), layer.router, layer.experts, shared_scale=gate[:, 0].sigmoid().float())


def assert_add_up(shares, whole, device):
    x = testing.random_rows(7, HIDDEN, device=device).requires_grad_()
    expected = exact(whole, x)
    routed = exact(replace(whole, experts=replace(whole.experts, shared=None)), x)
    assert testing.row_errors(routed, expected).max() > 0.1  # a second copy of the shared expert would show
    modules = [nn.MoE.from_layer(share) for share in shares]
    with torch.no_grad():
        testing.assert_rows_close(sum(exact(share, x) for share in shares), expected)
        testing.assert_rows_close(sum(share(x).float() for share in shares), expected)
        testing.assert_rows_close(sum(module(x, return_loss=True)[0].float() for module in modules), expected)
    total = sum(module(x).float() for module in modules)
    testing.assert_rows_close(total, expected)
    testing.assert_rows_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (total, expected)), limit=LIMIT)


@pytest.mark.parametrize("split", SPLITS)
def test_loaded_shares_add_up(folder, split, device):
    shares = [
        turnout.load_experts(folder, LAYER, device=device, share=Share(rank, 3, split=split)) for rank in range(3)
    ]
    assert all(share.experts.shared is not None for share in shares)  # `parallel.moe` runs it on every rank
    assert_add_up(shares, turnout.load_experts(folder, LAYER, device=device), device)


@pytest.mark.parametrize("first", SPLITS)
@pytest.mark.parametrize("second", SPLITS)
def test_shares_that_are_cut_again_add_up(folder, first, second, device):
    halves = [
        turnout.load_experts(folder, LAYER, device=device, share=Share(rank, 2, split=first)) for rank in range(2)
    ]
    quarters = [
        replace(half, experts=shard(half.experts, Share(rank, 2, split=second))) for half in halves for rank in range(2)
    ]
    assert_add_up(quarters, turnout.load_experts(folder, LAYER, device=device), device)


def test_a_module_keeps_its_share_when_it_is_quantised_and_compiled(folder):
    whole, *shares = (
        nn.MoE.from_layer(turnout.load_experts(folder, LAYER, share=share))
        for share in (None, Share(0, 2), Share(1, 2))
    )
    for module in (whole, *shares):
        module.experts.quantize("mxfp4").prepare()
    x = testing.random_rows(7, HIDDEN)
    with torch.no_grad():
        total = sum(torch.compile(share, backend="eager", fullgraph=True)(x).float() for share in shares)
        testing.assert_rows_close(total, whole(x))
