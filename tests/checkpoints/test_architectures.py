"""Each architecture's block, against transformers' own."""

import msgspec
import pytest
import torch
import transformers

import turnout
from support.tiny_models import HIDDEN, LAYER, SIZES, assert_same_block, build, edit_json, save_converted
from turnout.checkpoints.architectures import ARCHITECTURES, MULTIMODAL
from turnout.nn import MoE
from turnout.testing import random_rows

# The language models of the others have no class of their own that saves them.
MODELS = sorted({*SIZES, *MULTIMODAL} - {"glm4v_moe_text", "glm5_next_text", "minimax_m3_vl_text", "qwen3_vl_moe_text"})


def test_every_architecture_has_a_model_here():
    assert SIZES.keys() | {"kimi_k2"} == ARCHITECTURES.keys()


@pytest.mark.parametrize("model_type", MODELS)
def test_matches_transformers(tmp_path, model_type):
    model, x = build(model_type), random_rows(4, HIDDEN)
    for original_names in (True, False):
        model.save_pretrained(tmp_path / str(original_names), save_original_format=original_names)
        loaded = turnout.load_experts(tmp_path / str(original_names), LAYER)
        assert loaded.experts.gate_up.data.is_contiguous() and loaded.experts.down.data.is_contiguous()
        assert_same_block(loaded, model)
    assert torch.equal(MoE.from_layer(loaded).requires_grad_(False)(x), loaded(x))


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v2", {"mlp_bias": True}),
        ("deepseek_v3", {"norm_topk_prob": False, "n_shared_experts": 2}),
        ("gemma4_text", {"rms_norm_eps": 0.5}),
        ("llama4_text", {"intermediate_size": HIDDEN}),
        ("nemotron_h", {"mlp_bias": True, "moe_intermediate_size": HIDDEN}),
        *(("mixtral", {"hidden_act": name}) for name in ("gelu_pytorch_tanh", "gelu_fast", "gelu", "relu")),
    ],
)
def test_follows_the_config(tmp_path, model_type, changes):
    model = build(model_type, torch.float16, **changes)
    model.save_pretrained(tmp_path)
    loaded = turnout.load_experts(str(tmp_path), LAYER)
    assert loaded.experts.down.data.dtype == torch.float16
    assert_same_block(loaded, model, dtype=torch.float16)


@pytest.mark.parametrize("model_type", SIZES)
def test_defaults_are_those_of_transformers(model_type):
    theirs = transformers.AutoConfig.for_model(model_type).to_dict()
    schema, required = ARCHITECTURES[model_type], {"top_k_experts": 2} if model_type == "gemma4_text" else {}
    if model_type == "deepseek_v2":
        required = {"num_experts_per_tok": 2}
    left_out, stated = (msgspec.convert(fields | required, schema).architecture() for fields in ({}, theirs))
    assert left_out._replace(shared=left_out.shared is not False) == stated


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("model_type", "field"), [("deepseek_v3", "n_shared_experts"), ("qwen2_moe", "shared_expert_intermediate_size")]
)
def test_a_shared_expert_may_have_size_0_or_no_stated_size(tmp_path, model_type, field):
    empty, usual = build(model_type, **{field: 0}), build(model_type)
    empty.save_pretrained(tmp_path / "empty")
    loaded = turnout.load_experts(tmp_path / "empty", LAYER)
    assert loaded.experts.shared is None and loaded.shared_gate is None
    assert_same_block(loaded, empty)

    usual.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda fields: fields.pop(field))
    assert_same_block(turnout.load_experts(tmp_path, LAYER), usual)
    edit_json(tmp_path / "config.json", lambda fields: fields.update({field: 0}))
    with pytest.raises(ValueError, match=r"shared_expert.*a tensor that this architecture is not known to have"):
        turnout.load_experts(tmp_path, LAYER)


@pytest.mark.parametrize("size", [96, HIDDEN // 2, HIDDEN])
def test_qwen3_vl_as_released_is_input_major(tmp_path, size):
    model = build("qwen3_vl_moe", moe_intermediate_size=size)
    save_converted(
        model, tmp_path, lambda n, t: {n: t.mT.contiguous() if ".experts." in n else t}, original_names=False
    )
    assert_same_block(turnout.load_experts(tmp_path, LAYER), model)


def test_kimi_as_released_calls_itself_kimi_k2(tmp_path):
    model = build("kimi_k25")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda fields: fields["text_config"].update(model_type="kimi_k2"))
    assert_same_block(turnout.load_experts(tmp_path, LAYER), model)
    model = build("deepseek_v3")
    save_converted(model, tmp_path, lambda name, tensor: {name: tensor}, model_type="kimi_k2")
    assert_same_block(turnout.load_experts(tmp_path, LAYER), model)


def test_a_draft_models_layers_are_not_the_decoders(tmp_path):
    def convert(name, tensor):
        return {name: tensor, name.replace("model.", "mtp.", 1): -tensor} if ".layers." in name else {name: tensor}

    model = build("qwen3_next")
    save_converted(model, tmp_path, convert)
    assert_same_block(turnout.load_experts(tmp_path, LAYER), model)
