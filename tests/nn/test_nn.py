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
from turnout.formats import QUANTIZED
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


CASTS = {
    "bfloat16": lambda module: module.bfloat16(),
    "half": lambda module: module.half(),
    "float": lambda module: module.float(),
    "to": lambda module: module.to("cpu", torch.bfloat16),
    "type": lambda module: module.type(torch.bfloat16),
    "type fp32": lambda module: module.type(torch.float32),
    "type by name": lambda module: module.type("torch.HalfTensor"),
    "channels last": lambda module: module.to(memory_format=torch.channels_last),
    "share": lambda module: module.share_memory(),
}


def with_every_exact_tensor(format, bias_dtype=torch.float32):
    placement = turnout.Placement(map=torch.tensor([3, 2, 1, 0]))
    experts = testing.random_experts(4, HIDDEN, 64, format=format, bias=True, placement=placement)
    tensors = {"choice_bias": torch.tensor([-0.03, 0.0123, 0.3, 1e-3], dtype=bias_dtype)}
    tensors |= {"router_weight": testing.random_rows(4, HIDDEN) / 8, "expert_table": torch.tensor([[0, 1], [2, 3]])}
    return MoE.from_layer(turnout.LoadedLayer(experts=experts, router=Router(2, score="sigmoid"), **tensors))


def exact_tensors(layer):
    state = layer.state_dict()
    return {key: state[key].clone() for key in state if not key.endswith(("proj_bias", "gate.weight"))}


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("format", QUANTIZED)
def test_casts_spare_codes_scales_tables_and_the_choice_bias(format, prepared):
    source = with_every_exact_tensor(format)
    before = exact_tensors(source)
    if prepared:
        source.experts.prepare()
    for name, cast in CASTS.items():
        layer = cast(torch.nn.Sequential(copy.deepcopy(source)))[0]
        assert_same(exact_tensors(layer), before)
        assert (
            layer.gate.weight.dtype
            == layer.experts.down_proj_bias.dtype
            == cast(torch.nn.Linear(1, 1).bfloat16()).bias.dtype
        ), name
        assert torch.equal(*(each.experts.as_experts().down.decode(1, torch.float32) for each in (layer, source)))
    moved = source.to("meta", torch.float16).state_dict()
    assert all(moved[key].is_meta and moved[key].dtype == before[key].dtype for key in before)


@pytest.mark.parametrize("name", ["experts.down_proj_scale", "gate.e_score_correction_bias"])
def test_a_cast_behind_the_modules_back_is_refused(name):
    layer = with_every_exact_tensor("int4")
    tensor = layer.state_dict(keep_vars=True)[name]
    tensor.data = tensor.data.half()
    with pytest.raises(TypeError, match=f"{name.partition('.')[2]}: expected dtype .* as a cast damages it"):
        layer(X, token_ids=torch.arange(12) % 2)


@pytest.mark.parametrize("way", ["from_layer", "assign", "swap", "attribute"])
def test_the_choice_bias_is_fp32_however_it_was_stored(way):
    layer, key = with_every_exact_tensor("dense", torch.bfloat16), "gate.e_score_correction_bias"
    stored = layer.gate.e_score_correction_bias.bfloat16()
    if way == "attribute":
        layer.gate.e_score_correction_bias = stored
    elif way != "from_layer":
        torch.__future__.set_swap_module_params_on_conversion(way == "swap")
        try:
            layer.load_state_dict({key: stored.clone()}, strict=False, assign=True)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same({key: layer.state_dict()[key]}, {key: stored.float()})


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("format", "key"), [("fp8_block", "down_proj_scale_inv"), ("int4", "down_proj_scale")])
def test_scales_load_from_another_dtype_only_if_they_keep_their_values(format, key, assign):
    module = quantized(format).experts.prepare()
    held = module.state_dict()[key]
    module.load_state_dict({key: torch.full(held.shape, 0.375).half()}, strict=False, assign=assign)
    assert_same({key: module.state_dict()[key]}, {key: torch.full_like(held, 0.375)})
    if held.dtype != torch.float32:
        with pytest.raises(RuntimeError, match=f"{key}: expected torch.bfloat16"):
            module.load_state_dict({key: torch.full(held.shape, 0.3).half()}, strict=False, assign=assign)


@pytest.mark.parametrize(
    ("format", "options"),
    [("nvfp4", {}), ("int4", {"block": (1, 32), "zero_point": True}), ("fp8_block", {"block": (1, None)})],
)
def test_quantize_takes_the_options_of_the_function_and_rounds_once(format, options):
    module = quantized("dense").experts
    expected = module.as_experts().map(lambda weight: turnout.quantize(weight, format, **options))
    assert_same(module.quantize(format, **options).state_dict(), ExpertsModule(expected).state_dict())
    assert not any(each.requires_grad for each in module.parameters())
    bias = module.down_proj_bias
    before = list(module.prepare().parameters())
    module.quantize(format).quantize(format, **options)
    assert all(a is b for a, b in zip(before, module.parameters(), strict=True)) and module.down_proj_bias is bias
    if options:
        assert module.quantize(format, block=(1, 64)).as_experts().gate_up.block == (1, 64)


def test_one_global_scale_for_each_expert_can_be_loaded_over():
    source = quantized("nvfp4").experts
    module = ExpertsModule(
        copy.deepcopy(source).as_experts().map(lambda each: replace(each, global_scale=torch.ones(4)))
    )
    module.load_state_dict(source.state_dict())
    assert_same(module.state_dict(), source.state_dict())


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
        ("block", lambda layer: layer.experts.quantize("fp8_block", block=(0, 1))),
        ("zero_point", lambda layer: layer.experts.quantize("fp8_block", zero_point=True)),
    ],
)
def test_bad_input(name, call):
    with pytest.raises((ValueError, TypeError), match=f"^{name}.*: expected"):
        call(MoE(HIDDEN, 48, 4, Router(2)))
