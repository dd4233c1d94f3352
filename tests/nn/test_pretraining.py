"""Initialising a `MoE`, its router's statistics, and the update of its choice bias, in one process."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import turnout
from support.plain_block import plain_block
from turnout import Router, testing
from turnout.convert.prepare import pack
from turnout.formats import QUANTIZED
from turnout.nn import BiasBalancer, MoE, add_lora

X = testing.random_rows(24, 128, dtype=torch.float32)
MASK = torch.arange(24) % 5 != 0


def new_layer(**options):
    torch.manual_seed(0)
    return MoE(128, 128, 4, Router(2), choice_bias=True, shared_size=32, **options)


def poisoned_copy(layer):
    blank = copy.deepcopy(layer).to_empty(device="cpu")
    for tensor in (*blank.parameters(), *blank.buffers()):
        tensor.detach().view(torch.uint8).fill_(255)
    return blank


def test_a_layer_that_was_built_on_meta_is_initialised_as_a_new_one():
    with torch.device("meta"):
        layer = new_layer(bias=True)
    layer = poisoned_copy(layer)
    for module in layer.modules():
        module.reset_parameters()
    for name, tensor in layer.named_parameters():
        bound = (32 if "shared.down" in name else 128) ** -0.5
        assert 0.3 * bound < tensor.abs().max() <= bound, name
    assert not layer.gate.e_score_correction_bias.any()
    assert not torch.equal(*layer.experts.down_proj[:2])


def test_the_other_tensors_are_initialised_too():
    extras = {"shared_gate": torch.ones(128), "expert_scale": torch.ones(4), "norm_weight": torch.ones(128)}
    layer = MoE.from_layer(replace(new_layer()._as_layer(), **extras))
    add_lora(layer, 4)
    layer = poisoned_copy(layer)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(tensor.isfinite().all() for tensor in layer.state_dict().values())
    assert (layer.expert_scale == 1).all() and (layer.norm_weight == 1).all()
    assert layer.experts.adapter["down_proj"].a.any() and not layer.experts.adapter["down_proj"].b.any()


@pytest.mark.parametrize("format", QUANTIZED)
def test_quantised_experts_get_rounded_weights(format, monkeypatch):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    dense, layer = new_layer(dtype=torch.bfloat16), new_layer(dtype=torch.bfloat16)
    layer.experts.quantize(format).prepare()
    layer = poisoned_copy(layer)
    for each in dense, layer:
        torch.manual_seed(1)
        each.reset_parameters()
    dense.experts.quantize(format)
    assert torch.equal(layer(X.bfloat16()), dense(X.bfloat16()))


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
def test_stats_match_a_plain_block(mask):
    layer, kept = new_layer(), slice(None) if mask is None else mask
    layer.gate.e_score_correction_bias.normal_(std=0.05)
    expected, logits, ids = plain_block(layer, X)
    x = X if mask is None else X.where(mask[:, None], torch.nan)
    y, stats = layer(x.view(2, 12, -1), return_stats=True, mask=None if mask is None else mask.view(2, 12))
    torch.testing.assert_close((y.flatten(0, 1)[kept], stats.logits[kept]), (expected[kept], logits[kept]))
    assert torch.equal(stats.expert_ids[kept], ids[kept])
    assert torch.equal(stats.counts, ids[kept].flatten().bincount(minlength=4))
    assert stats.balance_loss == layer(x, return_loss=True, mask=mask)[1]

    z_losses = layer(X, return_stats=True, mask=mask)[1].z_loss, logits[kept].exp().sum(1).log().square().mean()
    torch.testing.assert_close((stats.z_loss, z_losses[0]), (z_losses[1],) * 2)
    torch.testing.assert_close(*(torch.autograd.grad(each, layer.gate.weight) for each in z_losses))
    assert layer(X[:0], return_stats=True)[1].z_loss == 0


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(partial(checkpoint, layer, use_reentrant=False), fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        lambda layer: partial(checkpoint, layer, use_reentrant=False),
        lambda layer: partial(checkpoint, layer, use_reentrant=True),
        compiled,
    ],
    ids=["plain", "checkpointed", "reentrant", "compiled"],
)
def test_the_bias_moves_against_the_load_of_all_micro_batches(wrap):
    layer = new_layer()
    balancer, run, bias = BiasBalancer(layer, 0.01), wrap(layer), layer.gate.e_score_correction_bias
    for _ in range(2):
        y, _, ids = plain_block(layer, X)
        counts, wanted = ids.flatten().bincount(minlength=4), torch.autograd.grad(y.sum(), layer.gate.weight)[0]
        expected = bias + 0.01 * (counts.float().mean() - counts).sign()
        for part in X.chunk(2):
            (1024 * run(part.clone().requires_grad_()).sum()).backward()
        torch.testing.assert_close(layer.gate.weight.grad / 1024, wanted)
        layer.zero_grad()
        assert torch.equal(balancer.step()[""], counts)
        assert bias.any() and torch.equal(bias, expected)


def test_what_does_not_train_the_router_is_not_counted():
    model = torch.nn.Sequential(new_layer(), new_layer())
    before, balancer = copy.deepcopy(model.state_dict()), BiasBalancer(model)
    model(X)
    with torch.no_grad():
        model(X)
    model.eval()(X).sum().backward()
    assert not any(load.any() for load in balancer.step().values())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    model.train()[1].gate.requires_grad_(False)
    model[1](model[0](X, mask=MASK)).sum().backward()
    assert {name: load.sum() for name, load in balancer.step().items()} == {"0": 2 * MASK.sum(), "1": 0}
    assert [layer.gate.e_score_correction_bias.any() for layer in model] == [True, False]


def test_a_skewed_router_is_evened_out():
    layer, x = new_layer(bias=True), testing.random_rows(200, 128, dtype=torch.float32)
    layer.gate.bias.detach()[0] += 1.5
    balancer, busiest = BiasBalancer(layer, 0.01), []
    for _ in range(40):
        layer(x).sum().backward()
        busiest.append(balancer.step()[""].max())
    assert busiest[0] > 180 and busiest[-1] < 115


@pytest.mark.gpu
def test_on_a_gpu_the_host_never_waits(device):
    layer, x = new_layer(device=device, dtype=torch.bfloat16), X.to(device, torch.bfloat16)
    balancer = BiasBalancer(layer)
    try:
        for mode in "default", "error":
            torch.cuda.set_sync_debug_mode(mode)
            y, stats = layer(x, return_stats=True)
            (y.sum() + stats.z_loss).backward()
            load = balancer.step()[""]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(load, stats.expert_ids.flatten().bincount(minlength=4))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("return_loss", lambda layer: layer(X, return_loss=True, return_stats=True)),
        ("rate", lambda layer: BiasBalancer(layer, -1)),
        ("rate", lambda layer: BiasBalancer(layer, torch.nan)),
        ("group", lambda layer: BiasBalancer(layer, group=2)),
        ("model", lambda layer: BiasBalancer(layer.parameters())),
        ("model", lambda layer: BiasBalancer(MoE(8, 8, 4, Router(2)))),
        ("model", lambda layer: BiasBalancer(layer.to("meta"))),
        ("mesh", lambda layer: turnout.nn.shard_experts(layer, None)),
    ],
)
def test_bad_input(name, call):
    with pytest.raises((ValueError, TypeError), match=f"^{name}.*: expected"):
        call(new_layer())
