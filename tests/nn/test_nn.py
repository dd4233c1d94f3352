"""`turnout.nn.MoE` and `ExpertsModule`."""

import copy
from dataclasses import replace

import pytest
import torch
from torch._functorch import config as functorch_config
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import turnout
from support.tiny_models import HIDDEN, LAYER, VOCABULARY, build, run_block
from turnout import Router, reference, testing
from turnout.convert.prepare import pack
from turnout.nn import ExpertsModule, MoE

X = testing.random_rows(12, HIDDEN, dtype=torch.float32)


@pytest.fixture(autouse=True)
def packs_anywhere(monkeypatch):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)


def quantized(format="mxfp4", layout="interleaved", seed=0):
    experts = testing.random_experts(4, HIDDEN, 64, format=format, layout=layout, bias=True, seed=seed)
    weight = testing.random_rows(4, HIDDEN, seed=seed + 1) / 8
    return MoE.from_layer(turnout.LoadedLayer(experts=experts, router=Router(2), router_weight=weight))


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert tensor.dtype == second[key].dtype and torch.equal(tensor.float(), second[key].float()), key


@pytest.mark.parametrize("gated", [True, False])
def test_a_new_layer_matches_the_oracle_and_trains(gated):
    torch.manual_seed(0)
    layer = MoE(HIDDEN, 32, 4, Router(2), gated=gated, bias=True, choice_bias=True, shared_size=48)
    bias = layer.gate.e_score_correction_bias.normal_(std=0.1)
    y, loss = layer(X.view(3, 4, -1), return_loss=True)
    logits = X @ layer.gate.weight.T + layer.gate.bias
    expected = reference.moe(X, logits, layer.router, layer.experts.as_experts(), choice_bias=bias)
    for result in (y, layer(X.view(3, 4, -1))):
        assert result.shape == (3, 4, HIDDEN)
        testing.assert_rows_close(result.flatten(0, 1), expected, limit=1e-5)
    (y.square().sum() + loss).backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in layer.parameters())


def test_loads_a_transformers_block_and_has_its_balance_loss():
    model = build("mixtral", torch.float32)
    layer = MoE(HIDDEN, 64, 4, Router(2))
    layer.load_state_dict(model.model.layers[LAYER].mlp.state_dict())
    mask = torch.arange(12) % 5 != 0
    y, loss = layer(X.where(mask[:, None], torch.nan), return_loss=True, mask=mask)
    testing.assert_rows_close(y[mask], run_block(model, LAYER, X, None)[mask], limit=1e-5)
    torch.testing.assert_close(loss, load_balancing_loss_func((X[mask] @ layer.gate.weight.T,), 4, 2) / 2)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_the_loss_evens_the_load(score):
    torch.manual_seed(0)
    layer, x = MoE(HIDDEN, 16, 4, Router(1, score=score), bias=True), testing.random_rows(256, HIDDEN).float()
    layer.gate.bias.data.copy_(torch.tensor([2.0, -2, -2, -2]))
    optimizer, losses = torch.optim.SGD([layer.gate.bias], lr=1), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(layer(x, return_loss=True)[1])
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > 2 and abs(losses[-1] - 1) < 0.05
    assert layer(x[:0], return_loss=True)[1] == 0


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v4", "gpt_oss", "qwen2_moe"])
def test_from_a_checkpoint(tmp_path, model_type):
    model, token_ids = build(model_type, torch.float32), torch.arange(12) % VOCABULARY
    model.save_pretrained(tmp_path)
    index = 0 if model_type == "deepseek_v4" else LAYER
    layer, expected = MoE.from_layer(turnout.load_experts(tmp_path, index)), run_block(model, index, X, token_ids)
    testing.assert_rows_close(layer(X, token_ids=token_ids), expected, limit=1e-4)
    testing.assert_rows_close(layer(X, token_ids=token_ids, return_loss=True)[0], expected, limit=1e-4)


@pytest.mark.parametrize("layout", ["interleaved", "gate_up", "pair"])
def test_state_dict_is_the_same_when_prepared_and_loads_in_place(layout):
    layer, other = quantized(layout=layout), quantized(layout=layout, seed=5)
    saved = copy.deepcopy(layer.state_dict())
    assert saved["experts.down_proj_blocks"].shape == (4, HIDDEN, 2, 16)
    layer.experts.prepare()
    assert layer.experts.as_experts().down.format == "mxfp4_packed"
    assert_same(layer.state_dict(), saved)

    addresses = [parameter.data_ptr() for parameter in layer.parameters()]
    layer.load_state_dict(other.state_dict())
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]
    testing.assert_rows_close(layer(X), other(X), limit=1e-5)

    some = {key: tensor for key, tensor in saved.items() if key.endswith("_scales")}
    layer.load_state_dict(some, strict=False)
    layer.experts.unprepare()
    assert_same(layer.state_dict(), other.state_dict() | some)


@pytest.mark.parametrize(("format", "key"), [("mxfp4", "experts.down_proj_blocks"), ("fp8_block", "experts.down_proj")])
@pytest.mark.parametrize("damage", [torch.Tensor.bfloat16, lambda tensor: tensor[:2]], ids=["dtype", "shape"])
def test_a_wrong_state_dict_leaves_the_experts_alone(format, key, damage):
    layer, wrong = quantized(format), quantized(format, seed=5).state_dict()
    before = copy.deepcopy(layer.experts.prepare().state_dict())
    with pytest.raises(RuntimeError, match=f"{key}: expected torch"):
        layer.load_state_dict(wrong | {key: damage(wrong[key])})
    assert_same(layer.experts.state_dict(), before)


def test_a_prepared_layer_on_meta_is_filled_by_assignment():
    layer, other = quantized(), quantized(seed=5)
    layer.experts.prepare()
    layer.to("meta").load_state_dict(other.state_dict(), assign=True)
    testing.assert_rows_close(layer(X), other(X), limit=1e-5)


def test_casts_spare_codes_scales_and_the_choice_bias():
    layer = MoE(HIDDEN, 128, 4, Router(2), choice_bias=True)
    layer.experts.quantize("fp8_block")
    before = copy.deepcopy(layer.experts.state_dict())
    layer.bfloat16()
    assert_same(layer.experts.state_dict(), before)
    assert (layer.gate.weight.dtype, layer.gate.e_score_correction_bias.dtype) == (torch.bfloat16, torch.float32)
    assert all(tensor.is_meta for tensor in layer.to("meta").state_dict().values())


def test_fp8_scales_load_from_e8m0_but_not_from_plain_bytes():
    layer, key = quantized("fp8_block"), "experts.down_proj_scale_inv"
    scale = torch.full_like(layer.state_dict()[key], 0.25).to(torch.float8_e8m0fnu)
    layer.load_state_dict({key: scale}, strict=False)
    with pytest.raises(RuntimeError, match=f"{key}: expected torch.float32"):
        layer.load_state_dict({key: scale.view(torch.uint8)}, strict=False)
    assert layer.state_dict()[key].eq(0.25).all()


@pytest.mark.parametrize("name", ["down_proj", "down_proj_bias"])
def test_a_parametrised_tensor_is_used(name):
    layer = MoE(HIDDEN, 32, 4, Router(2), bias=True)
    expected = copy.deepcopy(layer)
    getattr(expected.experts, name).data.relu_()
    torch.nn.utils.parametrize.register_parametrization(layer.experts, name, torch.nn.ReLU())
    assert torch.equal(layer(X), expected(X))


def test_a_placement_is_kept():
    placement = turnout.Placement(map=torch.tensor([-1, 1, 0, -1]))
    experts = testing.random_experts(2, HIDDEN, 32, dtype=torch.float32, placement=placement)
    routing = turnout.route(testing.random_rows(12, 4), Router(2))
    module = copy.deepcopy(ExpertsModule(experts)).to_empty(device="cpu")
    module.load_state_dict(ExpertsModule(experts).state_dict())
    y = module(X, routing.expert_ids, routing.weights)
    testing.assert_rows_close(y, reference.apply_experts(X, routing, experts), limit=1e-5)


@functorch_config.patch(backward_pass_autocast="off")  # as in the eager pass
def test_compiles_under_autocast():
    torch.compiler.reset()
    layer = MoE(HIDDEN, 32, 4, Router(2), shared_size=32)
    results = []
    for run in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer):
        with torch.autocast("cpu", torch.bfloat16):
            y, loss = run(X, return_loss=True)
        results.append((y, loss, *torch.autograd.grad(y.sum() + loss, list(layer.parameters()))))
    assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("router", lambda layer: MoE(8, 8, 4, 2)),
        ("num_experts", lambda layer: MoE(8, 8, 1, Router(2))),
        ("x", lambda layer: layer(X[:, :64])),
        ("router_weight", lambda layer: replace(layer._as_layer(), router_weight=layer.gate.weight.T)(X)),
        ("mask", lambda layer: layer(X, return_loss=True, mask=torch.ones(5, dtype=torch.bool))),
        ("return_loss", lambda layer: layer(X, mask=torch.ones(12, dtype=torch.bool))),
        ("format", lambda layer: layer.experts.quantize("mxfp4")),
    ],
)
def test_bad_input(name, call):
    with pytest.raises((ValueError, TypeError), match=f"^{name}.*: expected"):
        call(MoE(HIDDEN, 48, 4, Router(2)))
