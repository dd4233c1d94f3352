"""PEFT's LoRA on experts that Turnout runs, against PEFT's own layer on dense experts with the same values."""

import copy

import peft
import pytest
import torch
import transformers
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from support.adapters import (
    BOTH,
    TOKENS,
    assert_differs,
    assert_gives,
    disturb,
    logits,
    lora_config,
    on_turnout,
    pair,
)
from support.hooked_models import build as build_hooked
from support.tiny_models import HIDDEN, build, edit_json, save_quantized
from turnout import Router, reference, route, testing
from turnout.convert.prepare import pack
from turnout.formats import QUANTIZED
from turnout.integrations.peft.layer import active_lora
from turnout.integrations.transformers import dequantize_experts, quantize_experts, register
from turnout.integrations.transformers.experts import read_experts
from turnout.nn import ExpertsModule, MoE, add_lora, load_lora, save_lora

register()


def tuned(model, **changes):
    return disturb(peft.get_peft_model(model, lora_config(**changes)))


def gradients(model):
    model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def forbid_building_sums(monkeypatch):
    """PEFT builds W + BA with a parametrisation, which only the router may have."""
    stock = torch.nn.utils.parametrize.register_parametrization

    def on_the_router_only(module, name, proxy):
        assert name == "weight"
        return stock(module, name, proxy)

    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", on_the_router_only)


def assert_interchangeable(ours, dense, folder, monkeypatch, **changes):
    """Logits and gradients are stock PEFT's, and adapters go both ways."""
    fresh, base = copy.deepcopy(ours), logits(dense)
    tuned(ours, **changes).save_pretrained(folder / "ours")
    theirs = peft.PeftModel.from_pretrained(dense, folder / "ours", is_trainable=True)
    assert "turnout" not in "".join(type(module).__module__ for module in theirs.modules())
    theirs.save_pretrained(folder / "theirs")
    expected, wanted = logits(theirs), gradients(theirs)
    assert_differs(theirs, base)

    forbid_building_sums(monkeypatch)
    again = peft.PeftModel.from_pretrained(fresh, folder / "theirs", is_trainable=True)
    assert_gives(ours, expected)
    assert_gives(again, expected)
    found = gradients(again)
    assert found.keys() == wanted.keys() and any("experts" in name for name in found)
    for name, gradient in found.items():
        assert (gradient - wanted[name]).norm() <= 1e-3 * wanted[name].norm(), name


@pytest.mark.parametrize(
    ("model_type", "format", "changes"),
    [
        ("qwen3_moe", None, {"use_rslora": True, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": 7}}),
        ("gpt_oss", None, {}),
        ("gpt_oss", "fp8_block", {}),
        ("mixtral", "int4", {"target_parameters": ["1.mlp.experts.gate_up_proj"]}),
        ("qwen2_moe", "mxfp4", {"target_modules": "all-linear", "target_parameters": None}),
        *[("granitemoe", format, {}) for format in QUANTIZED],
    ],
)
def test_it_is_pefts_own_lora(tmp_path, monkeypatch, model_type, format, changes):
    assert_interchangeable(*pair(model_type, format), tmp_path, monkeypatch, **changes)


def test_experts_with_no_gate(tmp_path, monkeypatch):
    dense = build_hooked("NemotronHExperts")
    targets = ["experts.up_proj", "experts.down_proj"]
    assert_interchangeable(
        on_turnout(dense), dense, tmp_path, monkeypatch, target_modules=[], target_parameters=targets
    )


@pytest.mark.parametrize(("model_type", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8_block")])
def test_over_a_quantised_checkpoint(tmp_path, monkeypatch, model_type, format):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # it would expand
    dense = save_quantized(tmp_path, model_type, format)
    dtype = torch.bfloat16 if format == "mxfp4" else torch.float32
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="turnout", dtype=dtype)
    ours = ours.to(torch.float32) if dtype != torch.float32 else ours
    assert any(each.itemsize == 1 for each in ours.parameters())
    monkeypatch.setattr(ExpertsModule, "_unpacked", None)  # saving or loading an adapter must not copy the weights
    assert_interchangeable(ours, dense, tmp_path, monkeypatch)


@pytest.mark.parametrize("format", [None, "int4"])
def test_named_adapters_are_switched_joined_disabled_and_deleted(tmp_path, format):
    ours, dense = pair(format=format)
    base, model = logits(dense), peft.get_peft_model(ours, lora_config())
    model.add_adapter("other", lora_config(r=2, lora_alpha=1))
    disturb(model).save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(dense, tmp_path)
    theirs.load_adapter(tmp_path / "other", "other")
    for active in ("default", "other", ["default", "other"]):
        for each in (model, theirs):
            each.base_model.set_adapter(active)
        assert_gives(model, logits(theirs))
    model.set_adapter("other")
    with model.disable_adapter():
        assert_gives(model, base)
    assert_differs(model, base)
    assert all(".other." in name for name in gradients(model))
    with pytest.raises(ValueError, match="mixed adapter batches"):
        copy.deepcopy(model).eval()(input_ids=TOKENS, adapter_names=["default", "other"])
    for each in (model, theirs):
        each.set_adapter("default")
    model.delete_adapter("other")
    assert_gives(model, logits(theirs))
    assert_gives(model.unload(), base)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_merging_and_unmerging(tmp_path, model_type):
    ours, dense = pair(model_type)
    model = tuned(ours)
    base, expected = logits(dense), logits(model)
    model.merge_adapter()
    assert_gives(model, expected)
    with model.disable_adapter():
        assert_gives(model, base)
    assert_gives(model, expected)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_gives(type(dense).from_pretrained(tmp_path, experts_implementation="eager"), expected)


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_merging_into_quantised_experts_is_refused_before_any_layer_is_merged(method):
    model = tuned(pair(format="fp8_block")[0])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(NotImplementedError, match="merge it into the dense model"):
        getattr(model, method)()
    assert all(torch.equal(tensor.float(), before[name].float()) for name, tensor in model.state_dict().items())


def test_an_adapter_merges_once_the_experts_are_dense_or_if_it_leaves_them_alone():
    model = peft.get_peft_model(pair("gpt_oss", "int4")[0], lora_config())
    model.add_adapter("attention", lora_config(target_parameters=None))
    expected, trained = logits(disturb(model)), gradients(model).keys()
    model.merge_adapter(["attention"])
    model.unmerge_adapter()
    dequantize_experts(model.get_base_model())
    assert gradients(model).keys() == trained
    assert_gives(model.merge_and_unload(), expected)


@pytest.mark.parametrize(
    "option",
    [
        {"lora_dropout": 0.1},
        {"use_dora": True},
        {"lora_bias": True},
        {"fan_in_fan_out": True},
        {"use_qalora": True},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"},
        {"target_parameters": ["down_proj_scales"]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_applied_is_refused_by_name(option):
    model, _ = pair(format="mxfp4")
    names = [name for name, _ in model.named_parameters()]
    with pytest.raises(ValueError, match=f"^{next(iter(option))}: "):
        peft.get_peft_model(model, lora_config(**option))
    assert names == [name for name, _ in model.named_parameters()]


def test_a_model_that_is_switched_or_quantised_later(monkeypatch):
    model = tuned(build("qwen3_moe", torch.float32))
    expected = logits(model)
    model.set_experts_implementation("turnout")
    with monkeypatch.context() as patch:
        forbid_building_sums(patch)
        assert_gives(model, expected)
    model.set_experts_implementation("eager")
    assert_gives(model, expected)

    rounded = tuned(pair(format="int4")[0])
    peft.set_peft_model_state_dict(rounded, peft.get_peft_model_state_dict(model))
    quantize_experts(model.get_base_model(), "int4")
    assert_gives(model, logits(rounded))


def test_it_compiles_whole_with_activation_checkpointing():
    model = tuned(pair(format="int4")[0], target_modules=[])
    wanted = gradients(copy.deepcopy(model))
    model.gradient_checkpointing_enable()
    model.train().get_base_model().model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(model), wanted)


@pytest.mark.parametrize("format", [None, *QUANTIZED])
def test_the_kernels_take_pefts_factors(device, format):
    model = on_turnout(build("qwen3_moe", moe_intermediate_size=128)).to(device)
    if format is not None:
        quantize_experts(model, format)
    layer = tuned(model, target_modules=[]).get_base_model().model.layers[0].mlp.experts
    x = testing.random_rows(64, HIDDEN, device=device)
    routing = route(testing.random_rows(64, 4, device=device), Router(2))
    out = layer(x, routing.expert_ids, routing.weights)
    loras = {each.parameter_name: active_lora(each) for each in (layer, layer.base_layer)}
    base = layer.get_base_layer()
    expected = reference.apply_experts(x, routing, base.as_experts(loras) if format else read_experts(base, loras))
    testing.assert_rows_close(out, expected, limit=0.06 if format == "fp8_block" else 0.02)
    factors = [each for each in layer.parameters() if each.requires_grad]
    for ours, exact in zip(*(torch.autograd.grad(each.sum(), factors) for each in (out, expected)), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


def test_transformers_own_adapter_methods(tmp_path):
    ours, _ = pair("granitemoe", "int4")
    fresh = copy.deepcopy(ours)
    ours.add_adapter(lora_config())
    disturb(ours).save_pretrained(tmp_path)
    assert_differs(fresh, logits(ours))
    fresh.load_adapter(tmp_path)
    assert_gives(fresh, logits(ours))


def test_a_moe_of_our_own(tmp_path):
    layer = torch.nn.Sequential(MoE(HIDDEN, 64, 4, Router(2), shared_size=32))
    layer[0].experts.quantize("nvfp4")
    fresh, x = copy.deepcopy(layer), testing.random_rows(8, HIDDEN, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"target_parameters: expected experts\.gate_up_proj or"):
        peft.get_peft_model(layer, lora_config(target_modules=[], target_parameters=["down_proj"]))
    model = tuned(layer, target_modules=[])
    model.save_pretrained(tmp_path)
    assert not torch.allclose(model(x), fresh(x), atol=1e-3)
    load_lora(fresh, tmp_path)
    assert torch.equal(model(x), fresh(x))


def with_both(order, model, **changes):
    """PEFT's LoRA on attention, and that of `add_lora` on the experts."""
    config = lora_config(**{"target_parameters": None, "use_rslora": True} | changes)
    if order == "peft first":
        model = peft.get_peft_model(model, config)
        add_lora(model, 2, alpha=3, freeze=False)
        return disturb(model)
    add_lora(model, 2, alpha=3)
    expected = logits(disturb(model))
    model = peft.get_peft_model(model, config)
    assert_gives(model, expected)
    return disturb(model)


@pytest.mark.parametrize("format", [None, "mxfp4"])
@pytest.mark.parametrize("order", ["peft first", "add_lora first"])
def test_add_lora_joins_pefts_adapter(tmp_path, order, format):
    ours, dense = pair("mixtral", format)
    fresh, base, model = copy.deepcopy(ours), logits(dense), with_both(order, ours)
    expected = logits(model)
    assert len(found := gradients(model)) == 12 and all(each.any() for each in found.values())
    with model.disable_adapter():
        assert_gives(model, base)

    model.save_pretrained(tmp_path / "all")
    assert_gives(peft.PeftModel.from_pretrained(copy.deepcopy(dense), tmp_path / "all"), expected)
    with pytest.warns(UserWarning, match="experts' factors only"):
        save_lora(model, tmp_path / "experts")
    again = peft.PeftModel.from_pretrained(fresh, tmp_path / "all")
    load_lora(again, tmp_path / "experts")  # the same factors again
    assert_gives(again, expected)
    with pytest.raises(ValueError, match="model: expected one without LoRA"):
        add_lora(again, 2)
    if format is None:
        assert_gives(model.merge_and_unload(), expected)


@pytest.mark.parametrize("order", ["peft first", "add_lora first"])
def test_add_lora_refuses_an_adapter_that_could_not_be_loaded_again(order):
    with pytest.raises(ValueError, match=r"^use_dora: "):
        with_both(order, pair()[0], use_dora=True)


@pytest.mark.parametrize("order", ["peft first", "add_lora first"])
def test_add_lora_beside_dropout_on_attention(tmp_path, order):
    ours, dense = pair()
    with pytest.warns(UserWarning, match="lora_dropout stays on PEFT's other layers"):
        model = with_both(order, ours, lora_dropout=0.5)
    assert_differs(model.train(), logits(copy.deepcopy(model).eval()))
    model.eval().save_pretrained(tmp_path)
    assert_gives(peft.PeftModel.from_pretrained(dense, tmp_path), logits(model))


def test_factors_that_peft_would_leave_out_are_refused(tmp_path):
    def adapted():
        add_lora(model := pair()[0], 2)
        return model

    with pytest.raises(ValueError, match="target_parameters: expected none on experts that have LoRA"):
        peft.get_peft_model(adapted(), lora_config())
    with pytest.raises(ValueError, match="peft_config: expected a LoraConfig"):
        peft.get_peft_model(adapted(), peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]))
    with pytest.raises(ValueError, match="PEFT would leave out"):
        peft.get_peft_model(adapted(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model = peft.get_peft_model(pair()[0], lora_config(target_parameters=None))
    add_lora(model.get_base_model().model.layers[0].mlp, 2)
    for action in (model.disable_adapter, model.merge_and_unload, lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match="PEFT would leave out"):
            action()


@pytest.mark.parametrize(
    ("model_type", "change", "message"),
    [
        ("olmoe", lambda fields: fields.update(peft_version="0.18.1"), "PEFT 0.18.1 stored .* transposed"),
        ("olmoe", lambda fields: fields.pop("peft_version"), "PEFT 0.17 or before stored .* transposed"),
        ("olmoe", lambda fields: fields.update(lora_B_layout="grouped_by_expert"), "lora_B_layout"),
        ("olmoe", lambda fields: fields.update(use_new_maths=True), "use_new_maths"),
        ("olmoe", lambda fields: fields.update(lora_B_layout="rank_major"), None),
        ("gpt_oss", lambda fields: fields.pop("peft_version"), None),  # input-major stacks have not changed
    ],
)
@pytest.mark.filterwarnings("ignore:Unexpected keyword arguments")
def test_an_adapter_that_peft_would_misread_is_refused(tmp_path, model_type, change, message):
    ours, dense = pair(model_type, "mxfp4")
    theirs = tuned(dense, target_parameters=BOTH[:1])
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", change)
    if message is None:
        return assert_gives(peft.PeftModel.from_pretrained(ours, tmp_path), logits(theirs))
    with pytest.raises(ValueError, match=message):
        peft.PeftModel.from_pretrained(ours, tmp_path)


@pytest.mark.parametrize("load", [peft.PeftModel.load_adapter, hotswap_adapter])
def test_nor_does_it_replace_the_factors_of_an_adapter(tmp_path, load):
    ours, dense = pair("olmoe")
    tuned(dense, target_parameters=BOTH[:1], peft_version="0.18.1").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="transposed"):
        load(tuned(ours, target_parameters=BOTH[:1]), tmp_path, "default")


def test_an_adapter_from_when_experts_were_linear_layers_loads_and_is_saved_anew(tmp_path):
    (ours, dense), tensors = pair("mixtral", "int4"), {}
    for name, (outputs, inputs) in {"w1": (64, HIDDEN), "w3": (64, HIDDEN), "w2": (HIDDEN, 64)}.items():
        for index in range(8):
            key = f"base_model.model.model.layers.{index // 4}.block_sparse_moe.experts.{index % 4}.{name}"
            tensors[f"{key}.lora_A.weight"] = torch.randn(2, inputs) / 8
            tensors[f"{key}.lora_B.weight"] = torch.randn(outputs, 2) / 8
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"], peft_version="0.18.0").save_pretrained(tmp_path)
    fresh, expected = copy.deepcopy(ours), logits(peft.PeftModel.from_pretrained(dense, tmp_path))
    assert_differs(ours, expected)
    peft.PeftModel.from_pretrained(ours, tmp_path).save_pretrained(tmp_path / "again")
    assert_gives(peft.PeftModel.from_pretrained(fresh, tmp_path / "again"), expected)


def test_a_peft_that_would_transpose_new_factors_is_refused(monkeypatch):
    monkeypatch.setattr(peft, "__version__", "0.18.1")
    with pytest.raises(ImportError, match=r"PEFT 0\.18\.1 .* transposed"):
        tuned(pair()[0])
