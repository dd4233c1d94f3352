"""Saving quantised experts, by `save_pretrained` and by `turnout quantize`, and who reads the result."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from typer.testing import CliRunner

import turnout
from support import hooked_models
from support.compressed import read_compressed
from support.hardware import HAS_GPU
from support.tiny_models import VOCABULARY, build, save_quantized
from turnout.cli import app
from turnout.convert.prepare import pack
from turnout.integrations.transformers import dequantize_experts, quantize_experts, register
from turnout.integrations.transformers.replacement import replacements

register()
pytestmark = pytest.mark.filterwarnings("ignore:transformers does not read")
TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
FORMATS = {
    "fp8": ("fp8_block", {}),
    "fp8-channel": ("fp8_block", {"block": (1, None)}),
    "fp8-tensor": ("fp8_block", {"block": (None, None)}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {}),
    "int4": ("int4", {}),
    "int4-32": ("int4", {"block": (1, 32)}),
    "int4-zeros": ("int4", {"block": (1, 32), "zero_point": True}),
}


def quantized(model_type, name, **sizes):
    model = build(model_type, **sizes)
    quantize_experts(model, FORMATS[name][0], **FORMATS[name][1])
    return model


def load(like, folder, **options):
    model, report = type(like).from_pretrained(
        folder, **{"experts_implementation": "turnout"} | options, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def as_dense(model):
    dense = copy.deepcopy(model)
    dequantize_experts(dense)
    return dense


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert tensor.dtype == second[key].dtype and torch.equal(tensor.float(), second[key].float()), key


def assert_same_values(first, second):
    assert_same(*({key: each.bfloat16() for key, each in model.state_dict().items()} for model in (first, second)))


def files_in(folder):
    return {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}


def run_quantize(source, dest, name, *more):
    format, options = FORMATS[name]
    if "block" in options:
        more += "--block", "x".join(str(side or "all") for side in options["block"])
    more += ("--zero-point",) * ("zero_point" in options)
    return CliRunner().invoke(app, ["quantize", str(source), str(dest), "--format", format, "--device", "cpu", *more])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    sizes = {"qwen2_moe": {"moe_intermediate_size": 128}, "granitemoe": {"intermediate_size": 128}, "gpt_oss": {}}
    models = {name: build(name, **each) for name, each in sizes.items()}
    folders = {name: tmp_path_factory.mktemp(name) for name in models}
    for name, model in models.items():
        model.save_pretrained(folders[name])
    return {name: (models[name], folders[name]) for name in models}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("model_type", ["qwen2_moe", "granitemoe", "gpt_oss"])
@torch.no_grad()
def test_every_format_is_read_back(tmp_path, monkeypatch, sources, model_type, name):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    model, source = copy.deepcopy(sources[model_type][0]), sources[model_type][1]
    quantize_experts(model, FORMATS[name][0], **FORMATS[name][1])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.save_pretrained(tmp_path / "saved")
    saved, config = files_in(tmp_path / "saved"), (tmp_path / "saved/config.json").read_text()
    assert "turnout" not in config.lower()

    again = load(model, tmp_path / "saved")
    assert len(replacements(again)) == 2 and torch.equal(again(TOKENS).logits, model(TOKENS).logits)
    held, read = list(replacements(model).values())[1].as_experts(), turnout.load_experts(tmp_path / "saved", 1).experts
    for ours, theirs in ((held.gate_up, read.gate_up), (held.down, read.down)):
        assert torch.equal(turnout.unprepare(ours).data.view(torch.uint8), theirs.data.view(torch.uint8))
        assert torch.equal(*(turnout.dequantize(each, dtype=torch.float32) for each in (ours, theirs)))

    result = run_quantize(source, tmp_path / "converted", name)
    assert result.exit_code == 0, result.output
    assert_same(files_in(tmp_path / "converted"), saved)
    assert torch.equal(load(model, tmp_path / "converted")(TOKENS).logits, model(TOKENS).logits)

    is_read = (
        name not in ("nvfp4", "int4-zeros") if model_type == "qwen2_moe" else (model_type, name) == ("gpt_oss", "mxfp4")
    )
    assert any("without Turnout" in str(each.message) for each in caught) != is_read
    assert ("without Turnout" in result.output) != is_read
    for folder in ("saved", "converted") if is_read and not HAS_GPU else ():  # there it would keep FP8
        stock = load(model, tmp_path / folder, experts_implementation="eager")
        assert not replacements(stock)
        assert_same_values(stock, as_dense(model))
    if "compressed-tensors" in config:
        values = read_compressed(tmp_path / "converted")
        (module,) = {key.partition(".experts.")[0] for key in values if ".layers.1." in key}
        for expert in range(4):
            names = ["gate_up_proj"] if model_type == "gpt_oss" else ["gate_proj", "up_proj"]
            for weight, linears in ((held.gate_up, names), (held.down, ["down_proj"])):
                theirs = torch.cat([values[f"{module}.experts.{expert}.{linear}"] for linear in linears])
                assert torch.equal(weight.decode(expert, theirs.dtype), theirs)

    for each in again.parameters():
        each.view(torch.uint8).zero_()
    again.load_state_dict(saved)
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "transformers' own FP8", "dense"])
def test_lora_does_not_change_how_the_base_is_saved(tmp_path, monkeypatch, name):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    model = quantized("qwen3_moe", name) if name in FORMATS else build("qwen3_moe")
    if name == "transformers' own FP8":
        model = load(save_quantized(tmp_path / "source", "qwen3_moe", "fp8_block"), tmp_path / "source")
    model.set_experts_implementation("turnout")
    model.save_pretrained(tmp_path / "before")
    turnout.nn.add_lora(model, 2)
    model.save_pretrained(tmp_path / "after")
    base = {key: each for key, each in files_in(tmp_path / "after").items() if ".adapter." not in key}
    assert_same(base, files_in(tmp_path / "before"))
    assert (tmp_path / "after/config.json").read_text() == (tmp_path / "before/config.json").read_text()


@pytest.mark.parametrize(("model_type", "name"), [("mixtral", "dense"), ("qwen3_moe", "int4"), ("gpt_oss", "mxfp4")])
def test_from_pretrained_restores_the_factors_of_add_lora(tmp_path, model_type, name):
    model = quantized(model_type, name) if name in FORMATS else build(model_type)
    model.set_experts_implementation("turnout")
    plain, base = copy.deepcopy(model), model(TOKENS).logits
    turnout.nn.add_lora(model, 2, alpha=5)
    trained = {key: torch.randn_like(each) if ".adapter." in key else each for key, each in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=dict(trained))
    model.load_state_dict(trained)
    again, info = type(model).from_pretrained(tmp_path, experts_implementation="turnout", output_loading_info=True)
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits) and not info["unexpected_keys"]
    assert not torch.allclose(again(TOKENS).logits, base)

    plain.save_pretrained(tmp_path)  # which leaves the adapter's folder behind
    assert torch.equal(load(model, tmp_path)(TOKENS).logits, base)


STOCK = """
import pathlib, sys, safetensors.torch, transformers
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    safetensors.torch.save_file({key: each.clone() for key, each in model.state_dict().items()}, folder / "read")
assert "turnout" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="transformers would fetch kernels, and not expand the weights")
def test_transformers_reads_the_same_values_without_turnout(tmp_path):
    cases = [("mixtral", name) for name in ("fp8", "fp8-channel", "mxfp4", "int4")] + [("gpt_oss", "mxfp4")]
    models = {f"{kind}-{name}": quantized(kind, name, intermediate_size=128) for kind, name in cases}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    subprocess.run([sys.executable, "-c", STOCK, tmp_path], check=True)
    for name, model in models.items():
        assert_same(load_file(tmp_path / name / "read"), as_dense(model).state_dict())


@pytest.mark.parametrize("name", ["mxfp4", "int4-32"])
def test_scales_are_not_among_what_a_model_keeps_in_fp32(tmp_path, name):
    model = hooked_models.build("HYV4Experts", torch.bfloat16)
    assert "scale" in model._keep_in_fp32_modules_strict
    quantize_experts(model, FORMATS[name][0], **FORMATS[name][1])
    model.save_pretrained(tmp_path)
    for pair in zip(*(replacements(each).values() for each in (model, load(model, tmp_path))), strict=True):
        assert_same(*(module.state_dict() for module in pair))
