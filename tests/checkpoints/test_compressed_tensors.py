"""Checkpoints that compressed-tensors wrote, against its own reading of them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import turnout
from support.compressed import EXPERTS, group, save_compressed
from support.stored import assert_same_values, assert_shares_are_cuts
from support.tiny_models import LAYER, assert_same_block, build, edit_json
from turnout.checkpoints.quantization import PLAIN, read_quantization

BLOCK = f"model.layers.{LAYER}.mlp"
ROUTED = [f"{BLOCK}.experts.{expert}" for expert in range(4)]
INT4 = group("W4A16", group_size=32)


@pytest.fixture(scope="module")
def model():
    return build("qwen2_moe", moe_intermediate_size=128, shared_expert_intermediate_size=256)


def with_values(model, values):
    return transformers.Qwen2MoeForCausalLM.from_pretrained(
        None, config=model.config, state_dict=values, dtype=torch.float32, experts_implementation="eager"
    )


@pytest.mark.parametrize(
    ("scheme", "packing", "format", "block"),
    [
        (INT4, None, "int4", (1, 32)),
        (group("W4A16", actorder="weight"), None, "int4", (1, 128)),
        (group("W4A16_ASYM", group_size=64), None, "int4", (1, 64)),
        (group("W4A16_ASYM", strategy="channel", group_size=None), None, "int4", (1, 128)),
        (group("W4AFP8"), "naive-quantized", "int4", (1, 128)),
        (group("W4A16_ASYM", group_size=32), "int-quantized", "int4", (1, 32)),
        (group("NVFP4"), None, "nvfp4", None),
        (group("MXFP4A16"), None, "mxfp4", None),
        (group("MXFP8"), None, "fp8_block", (1, 32)),
        (group("FP8"), None, "fp8_block", (128, 128)),
        (group("FP8_DYNAMIC"), None, "fp8_block", (1, 128)),
        (group("FP8_BLOCK", block_structure=[96, 32]), None, "fp8_block", (96, 32)),
    ],
    ids=[
        *("int4", "weight-order", "zero-points", "int4-rows", "w4a8", "unpacked-zero-points", "nvfp4", "mxfp4"),
        *("mxfp8", "fp8-tensor", "fp8-channel", "fp8-partial-blocks"),
    ],
)
def test_every_format(tmp_path, model, scheme, packing, format, block):
    values = save_compressed(model, tmp_path, [scheme], format=packing)
    loaded = turnout.load_experts(tmp_path, LAYER)
    assert (loaded.experts.down.format, loaded.experts.down.block) == (format, block)
    assert (loaded.experts.down.zero_point is None) == scheme.weights.symmetric
    assert_same_values(loaded.experts, values, ROUTED)
    assert_same_values(loaded.experts.shared, values, [f"{BLOCK}.shared_expert"])
    assert_same_block(loaded, with_values(model, values))
    assert_shares_are_cuts(tmp_path, LAYER, loaded.experts)


def test_formats_differ_between_layers_and_from_the_shared_expert(tmp_path, model):
    first = group("NVFP4A16", r"re:model\.layers\.0\.mlp\.experts")
    routers = group("W4A16", f"{BLOCK}.gate", f"{BLOCK}.shared_expert_gate", group_size=32)
    groups = [group("FP8_DYNAMIC", "Linear"), first, group("W4A16", r"re:.*1\.mlp\.experts"), routers]
    values = save_compressed(model, tmp_path, groups, ["lm_head", r"re:.*0\.mlp\.shared_expert"])
    expanded = with_values(model, values)
    for layer, formats in enumerate([("nvfp4", "dense"), ("int4", "fp8_block")]):
        loaded = turnout.load_experts(tmp_path, layer)
        assert (loaded.experts.down.format, loaded.experts.shared.down.format) == formats
        router = values[f"model.layers.{layer}.mlp.gate.weight"]
        assert loaded.router_weight.dtype == torch.float32 and torch.equal(loaded.router_weight.bfloat16(), router)
        expanded.model.layers[layer].mlp.gate.weight.data = loaded.router_weight  # unrounded, so that choices agree
        assert_same_block(loaded, expanded, layer)

    quantization = read_quantization(json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    stored = load_file(tmp_path / "model.safetensors")
    for module in {name.rpartition(".")[0] for name in stored if "proj" in name or "gate" in name or "head" in name}:
        tensors = {
            name.removeprefix(f"{module}."): each for name, each in stored.items() if name.startswith(f"{module}.")
        }
        scheme = quantization.scheme_of(module)
        assert (scheme == PLAIN) == ("weight_scale" not in tensors)
        assert torch.equal(scheme.to_weight(tensors).decode(0, torch.bfloat16), values[f"{module}.weight"])


@pytest.mark.parametrize(
    ("groups", "ignore", "message"),
    [
        ([group("W8A16")], [], r"config\.json: quantization_config: type and num_bits: '8-bit int' is not supported"),
        ([group("W4A16", num_bits=2)], [], "'2-bit int' is not supported"),
        ([group("W4A16", group_size=16)], [], "group_size: 16 is not supported"),
        ([INT4], ["re:.*down_proj"], r"experts\.0: two formats within one expert .* down_proj is unquantised"),
        ([INT4, group("FP8", "re:.*.up_proj")], [], "two formats within one expert .* up_proj is FP8 per tensor"),
        ([INT4], [r"re:.*experts\.2\."], r"experts\.2\.gate_proj: expected compressed-tensors INT4 .* got unquantised"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused(tmp_path, model, groups, ignore, message):
    save_compressed(model, tmp_path, groups, ignore)
    with pytest.raises(ValueError, match=message):
        turnout.load_experts(tmp_path, LAYER)


@pytest.fixture(scope="module")
def int4_files(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("int4")
    save_compressed(model, folder, [INT4])
    return load_file(folder / "model.safetensors"), (folder / "config.json").read_text()


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


def rotation(location):
    return {"config_groups": {"R4": {"apply": [{"targets": ["re:.*down_proj$"], "location": location}]}}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: weights_of(c).update(actorder="group"), "actorder: 'group' is act-order, which is not supported"),
        (lambda c: weights_of(c).update(group_size=64), r"gate_proj: as .* groups of 64: scale: expected shape"),
        (lambda c: weights_of(c).update(symmetric=False), "weight_zero_point: no such tensor"),
        (lambda c: weights_of(c).update(num_bits="4"), r"config\.json: .*weights\.num_bits: expected int, got str"),
        (lambda c: c["config_groups"]["group_0"].update(format="marlin-24"), "'marlin-24' is not supported"),
        (lambda c: c.update(ignore=[EXPERTS]), r"leaves .*0\.gate_proj unquantised, but it has weight_packed"),
        (lambda c: c.update(ignore=["re:("]), "ignore: expected regular expressions"),
        (lambda c: c.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (lambda c: c.update(transform_config=rotation("input")), "transform_config: rotating the input of .*down_proj"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, int4_files, change, message):
    save_file(int4_files[0], tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(int4_files[1])
    edit_json(tmp_path / "config.json", lambda fields: change(fields["quantization_config"]))
    with pytest.raises(ValueError, match=message):
        turnout.load_experts(tmp_path, LAYER)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_quantisation_may_be_in_the_text_config(tmp_path, device):
    values = save_compressed(
        build("kimi_k25"), tmp_path, [group("W4A16", "Linear", group_size=32)], ["re:^(?!.*\\.experts)"]
    )
    edit_json(
        tmp_path / "config.json", lambda f: f["text_config"].update(quantization_config=f.pop("quantization_config"))
    )
    experts = turnout.load_experts(tmp_path, LAYER).experts
    assert (experts.down.format, experts.shared.down.format) == ("int4", "dense")
    block = next(name for name in values if name.endswith("experts.0.up_proj.weight")).removesuffix(".0.up_proj.weight")
    assert_same_values(experts, values, [f"{block}.{expert}" for expert in range(8)])
    moved = turnout.load_experts(tmp_path, LAYER, device=device).experts.gate_up.tensors()
    for name, tensor in experts.gate_up.tensors().items():
        assert moved[name].device.type == device and (device == "meta" or torch.equal(moved[name].cpu(), tensor))
