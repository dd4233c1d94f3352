"""What ModelOpt, GPTQModel, AutoAWQ and AutoRound wrote, against their own reading. See producers/make.py."""

import json

import pytest
import torch
from safetensors.torch import load_file

import turnout
from support.producers import FILES, unpack
from support.stored import assert_same_values, assert_shares_are_cuts
from support.tiny_models import edit_json
from turnout import reference, testing
from turnout.checkpoints.layer import moe_arguments
from turnout.checkpoints.quantization import PLAIN, read_quantization

UP = "model.layers.0.mlp.experts.1.up_proj"
FORMATS = {  # with the block of down, and whether it has zero points
    "auto-round": ("int4", (1, 32), False),
    "auto-round-as-gptq": ("int4", (1, 32), False),
    "auto-round-awq": ("int4", (1, 32), True),
    "auto-round-v2": ("int4", (1, 32), True),
    "awq": ("int4", (1, 32), True),
    "gptq-v1": ("int4", (1, 32), True),
    "gptq-v2-rows": ("int4", (1, 64), True),
    "modelopt-fp8": ("fp8_block", (96, 64), False),
    "modelopt-fp8-block": ("fp8_block", (32, 32), False),
    "modelopt-fp8-channel": ("fp8_block", (1, 64), False),
    "modelopt-int4": ("int4", (1, 32), False),
    "modelopt-mxfp4": ("mxfp4", None, False),
    "modelopt-mxfp8": ("fp8_block", (1, 32), False),
    "modelopt-nvfp4": ("nvfp4", None, False),
    "modelopt-nvfp4-llama4": ("nvfp4", None, False),
}


def assert_last_expert(folder, values):
    experts = turnout.load_experts(folder, 0).experts
    assert_same_values(experts.map(lambda weight: weight.map(lambda tensor: tensor[-1:])), values, ["values"])


def test_every_file_is_listed():
    assert {path.stem for path in FILES.glob("*.safetensors")} == FORMATS.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_the_values_are_the_producers(tmp_path, name):
    assert_last_expert(tmp_path, unpack(name, tmp_path))
    loaded = turnout.load_experts(tmp_path, 0)
    down = loaded.experts.down
    assert (down.format, down.block, down.zero_point is not None) == FORMATS[name]
    x = testing.random_rows(8, 96)
    testing.assert_rows_close(loaded(x, precision="high"), reference.moe(**moe_arguments(loaded, x, None)))
    assert_shares_are_cuts(tmp_path, 0, loaded.experts)


def test_the_files_hold_the_hard_cases(tmp_path):
    unpack("auto-round", tmp_path)
    scale = turnout.load_experts(tmp_path, 0).experts.down.scale
    assert scale.dtype == torch.float16 and (scale < 0).any()
    unpack("gptq-v1", tmp_path)
    assert (turnout.load_experts(tmp_path, 0).experts.down.zero_point == 0).any()


@pytest.mark.parametrize("name", [name for name in FORMATS if "llama4" not in name])
def test_a_stack_of_layers_needs_no_file(tmp_path, name):
    values, stored = unpack(name, tmp_path), load_file(tmp_path / "model.safetensors")
    quantization = read_quantization(json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    if "gptq-v" not in name:  # GPTQModel does not list what it passes over
        assert quantization.scheme_of("model.layers.0.mlp.gate") == PLAIN
    leaves = [key.removeprefix(f"{UP}.") for key in stored if key.startswith(UP)]
    stack = {
        leaf: torch.stack([stored[f"{module}.{leaf}"] for module in (UP.replace(".1.", ".0."), UP)]) for leaf in leaves
    }
    expected = values["values.up_proj.weight"]
    assert torch.equal(quantization.scheme_of(UP).to_weight(stack).decode(1, expected.dtype), expected)


@pytest.mark.parametrize(("name", "leaf"), [("modelopt-nvfp4", "weight_scale_2"), ("modelopt-fp8", "weight_scale")])
def test_gate_and_up_keep_their_own_scales(tmp_path, name, leaf):
    values = unpack(name, tmp_path, lambda tensors: {f"{UP}.{leaf}": 4 * tensors[f"{UP}.{leaf}"]})
    values["values.up_proj.weight"] *= 4
    assert_last_expert(tmp_path, values)


def test_older_exports_of_modelopt(tmp_path):
    values = unpack("modelopt-nvfp4", tmp_path)
    edit_json(tmp_path / "config.json", lambda fields: fields["quantization_config"].pop("quant_method"))
    assert_last_expert(tmp_path, values)
    edit_json(tmp_path / "config.json", lambda fields: fields.pop("quantization_config"))
    assert_last_expert(tmp_path, values)
    edit_json(tmp_path / "hf_quant_config.json", lambda fields: fields["quantization"].update(quant_algo="W8A16"))
    with pytest.raises(ValueError, match=r"hf_quant_config\.json: .*quant_algo: 'W8A16' is not supported"):
        turnout.load_experts(tmp_path, 0)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("gptq-v1", {"bits": 8, "group_size": 128, "dynamic": {r"+:.*\.experts\.": {"bits": 4, "group_size": 32}}}),
        ("gptq-v1", {"desc_act": True, "static_groups": True}),
        ("gptq-v1", {"checkpoint_format": None, "format": None, "sym": None}),
        ("awq", {"version": "GEMM", "modules_to_not_convert": None}),
        ("auto-round", {"bits": 2, "extra_config": {UP: {"bits": 4}, ".*experts.*": {"bits": 4}}}),
        ("modelopt-fp8", {"ignore": ["model.layers.0.mlp.gate", "model.layers.0.self_attn*", "model.layers.1*"]}),
        (
            "modelopt-nvfp4",
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}},
            },
        ),
    ],
)
def test_the_config_may_say_it_another_way(tmp_path, name, config):
    assert_last_expert(tmp_path, unpack(name, tmp_path, **config))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gptq-v1", {"desc_act": True}, "desc_act: true is act-order"),
        ("gptq-v1", {"bits": 8}, "bits: 8 is not supported"),
        ("gptq-v1", {"bits": "4"}, r"quantization_config\.bits: expected int, got str"),
        ("gptq-v1", {"checkpoint_format": "marlin"}, "checkpoint_format: 'marlin' is not supported"),
        ("gptq-v1", {"rotation": "hadamard"}, "rotation: 'hadamard' is not supported"),
        ("gptq-v1", {"group_size": 64}, "as GPTQ v1 in groups of 64 with zero points: "),
        ("gptq-v1", {"dynamic": {"-:.*experts": {}}}, "leaves .* unquantised, but it has g_idx, qweight"),
        ("gptq-v1", {"dynamic": {".*down_proj": {"bits": 3}}}, "bits: 3 is not supported"),
        ("auto-round-as-gptq", {"checkpoint_format": "gptq_v2"}, "qzeros: expected zero points of 8"),
        ("awq", {"version": "gemv"}, "version: 'gemv' is not supported"),
        ("awq", {"modules_to_not_convert": ["layers.0."]}, "leaves .* unquantised"),
        ("awq", {"quant_method": "gptq"}, "as GPTQ v1"),
        ("auto-round", {"packing_format": "auto_round:llm_compressor"}, "packing_format: .* is not supported"),
        ("auto-round", {"data_type": "mx_fp"}, "data_type: 'mx_fp' is not supported"),
        ("auto-round", {"extra_config": {UP: {"bits": 16}}}, "leaves .*up_proj unquantised"),
        ("auto-round", {"block_name_to_quantize": "model.layers.1"}, "leaves .* unquantised"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_SVD"}, "quant_algo: 'NVFP4_SVD' is not supported"),
        (
            "modelopt-nvfp4",
            {"quant_algo": "FP8"},
            "as FP8 per tensor: weight_scale_2: a tensor that this format is not",
        ),
        ("modelopt-nvfp4", {"ignore": ["model.layers.0*"]}, "leaves .* unquantised"),
        ("modelopt-fp8-channel", {"quant_algo": "FP8"}, r"as FP8 per tensor: weight_scale: expected shape"),
    ],
)
def test_a_config_is_refused_by_its_field(tmp_path, name, config, message):
    unpack(name, tmp_path, **config)
    with pytest.raises(ValueError, match=message):
        turnout.load_experts(tmp_path, 0)


@pytest.mark.parametrize(
    ("name", "leaf", "tensor", "message"),
    [
        ("gptq-v1", "g_idx", torch.arange(96).flip(0) // 32, "g_idx: is act-order"),
        ("gptq-v1", "scales", torch.ones(3, 64, dtype=torch.int16), "scales: expected dtype"),
        ("gptq-v1", "qweight", torch.zeros(12, dtype=torch.int32), "qweight: expected shape"),
        ("awq", "qzeros", torch.zeros(3, 4, dtype=torch.int32), "zero_point: expected shape"),
        ("modelopt-int4", "pre_quant_scale", torch.ones(96), "pre_quant_scale: .* not supported"),
        ("modelopt-nvfp4", "weight_scale_2", torch.ones(3), "weight_scale_2: expected shape"),
    ],
)
def test_a_tensor_is_refused_by_its_name(tmp_path, name, leaf, tensor, message):
    unpack(name, tmp_path, lambda tensors: {f"{UP}.{leaf}": tensor})
    with pytest.raises(ValueError, match=rf"model\.safetensors: {UP}: .*{message}"):
        turnout.load_experts(tmp_path, 0)
