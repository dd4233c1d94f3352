"""LoRA on modules, against the real PEFT."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from support.adapters import TOKENS, disturb, on_turnout
from support.damage import FAULTS, reports_damage
from support.hooked_models import build as build_hooked
from support.hooked_models import relative_error
from support.tiny_models import HIDDEN, build, edit_json, round_experts
from turnout import Router, testing
from turnout.convert.prepare import pack
from turnout.integrations.transformers import quantize_experts, register
from turnout.nn import MoE, add_lora, load_lora, save_lora

register()
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def assert_same_logits(ours, theirs, base):
    expected = theirs(input_ids=TOKENS).logits.flatten(0, 1)
    testing.assert_rows_close(ours(TOKENS).logits.flatten(0, 1), expected, limit=1e-4)
    assert relative_error(base(TOKENS).logits.flatten(0, 1), expected) > 0.01


@pytest.mark.parametrize("name", ["Qwen3MoeExperts", "GptOssExperts", "NemotronHExperts"])
def test_peft_reads_ours(tmp_path, name):
    base = build_hooked(name)
    ours = on_turnout(base)
    add_lora(ours, 3, alpha=5)
    testing.assert_rows_close(ours(TOKENS).logits[0], base(TOKENS).logits[0], limit=1e-5)
    assert all(each.requires_grad == (".adapter." in key) for key, each in ours.named_parameters())
    disturb(ours)
    save_lora(ours, tmp_path)
    assert_same_logits(ours, peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), base)


def test_an_adapter_over_prepared_mxfp4_has_the_checkpoints_row_order(tmp_path, monkeypatch):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    ours = build("gpt_oss")
    base = copy.deepcopy(ours).float()
    quantize_experts(ours, "mxfp4")
    ours.float()
    assert ours.model.layers[0].mlp.experts.as_experts().down.format == "mxfp4_packed"
    add_lora(ours, 2)
    disturb(ours)
    save_lora(ours, tmp_path)
    round_experts(base, "mxfp4")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), base)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt_oss", {"target_parameters": BOTH}),
        ("mixtral", {"target_parameters": ["1.mlp.experts.gate_up_proj"], "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": BOTH, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": 7}}),
    ],
)
def test_we_read_pefts_and_write_it_back(tmp_path, model_type, options):
    base = build(model_type, torch.float32)
    config = peft.LoraConfig(r=3, lora_alpha=4, target_modules=[], init_lora_weights=False, **options)
    theirs = peft.get_peft_model(copy.deepcopy(base), config)
    theirs.save_pretrained(tmp_path / "theirs")
    ours = on_turnout(base)
    load_lora(ours, tmp_path / "theirs")
    assert_same_logits(ours, theirs, base)

    sizes = []
    for model in (ours, theirs):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        sizes.append(sorted(float(each.grad.norm()) for each in model.parameters() if each.requires_grad))
    assert sizes[0] == pytest.approx(sizes[1], rel=1e-3)

    save_lora(ours, tmp_path / "ours")
    assert_same_logits(ours, peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "ours"), base)


def transposed(a, b, experts):
    """The same update from PEFT's A and B for a stack whose last two axes it took the other way round."""
    a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts))
    return b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)


def grouped_by_expert(a, b, experts):
    return a, b.unflatten(1, (-1, experts)).mT.flatten(1)


GROUPED = {"lora_B_layout": "grouped_by_expert"}


@pytest.mark.parametrize(
    ("model_type", "fields", "store"),
    [
        ("olmoe", {"peft_version": "0.18.1"}, transposed),  # its gate_up_proj is square
        ("olmoe", {"peft_version": None}, transposed),
        ("olmoe", {"peft_version": "0.19.1.dev0@abc"}, None),
        ("gpt_oss", {"peft_version": None}, None),
        ("gpt_oss", {"peft_version": "0.19.0"}, transposed),
        ("olmoe", GROUPED, grouped_by_expert),
        (
            "olmoe",
            {"unsloth_fused_expert_lora": {"parameters": {"gate_up_proj": GROUPED, "down_proj": GROUPED}}},
            grouped_by_expert,
        ),
    ],
)
def test_other_layouts_are_read(tmp_path, model_type, fields, store):
    base = build(model_type, torch.float32)
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=BOTH, init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(base), config)
    theirs.save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", lambda held: held.update(fields))
    if fields.get("peft_version", "") is None:
        edit_json(tmp_path / "adapter_config.json", lambda held: held.pop("peft_version"))
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "adapter_model.safetensors").items()}
    for a in [key for key in tensors if store and "lora_A" in key]:
        b = a.replace("lora_A", "lora_B")
        tensors[a], tensors[b] = (each.contiguous() for each in store(tensors[a], tensors[b], 4))
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    ours = on_turnout(base)
    load_lora(ours, tmp_path)
    assert_same_logits(ours, theirs, base)
    save_lora(ours, tmp_path, overwrite=True)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["peft_version"] == "0.22.0"
    assert_same_logits(ours, peft.PeftModel.from_pretrained(on_turnout(base), tmp_path), base)


def test_a_shared_expert_goes_on_training():
    layer = MoE(HIDDEN, 32, 4, Router(2), shared_size=32)
    add_lora(layer, 2, freeze=False)
    frozen = [name for name, each in layer.named_parameters() if not each.requires_grad]
    assert frozen == ["experts.gate_up_proj", "experts.down_proj"]


def test_codes_are_not_parametrised():
    layer = MoE(HIDDEN, 128, 4, Router(2))
    torch.nn.utils.parametrize.register_parametrization(
        layer.experts.quantize("fp8_block"), "down_proj", torch.nn.Identity()
    )
    with pytest.raises(NotImplementedError, match="down_proj: a parametrisation would change codes"):
        layer(torch.ones(1, HIDDEN))


def test_it_works_without_peft(tmp_path):
    script = """
import sys
sys.modules["peft"] = None
import torch, turnout
old, new = (turnout.nn.MoE(32, 32, 4, turnout.Router(2)) for _ in range(2))
turnout.nn.add_lora(old, 2)
turnout.nn.save_lora(old, sys.argv[1])
turnout.nn.load_lora(new, sys.argv[1])
assert torch.equal(old.experts.adapter.down_proj.a, new.experts.adapter.down_proj.a)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_beside_pefts_lora_on_attention(tmp_path):
    model = peft.get_peft_model(on_turnout(build("mixtral", torch.float32)), peft.LoraConfig(target_modules=["q_proj"]))
    add_lora(model, 2, freeze=False)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    trained = [name for name, each in model.named_parameters() if each.grad is not None]
    assert len(trained) == 12 and all("lora_" in name or ".adapter." in name for name in trained)
    with pytest.warns(UserWarning, match="experts' factors only"):
        save_lora(model, tmp_path)
    load_lora(on_turnout(build("mixtral")), tmp_path)


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_a_quantized_moe_learns_and_reloads(tmp_path, format):
    torch.manual_seed(0)
    layer = MoE(HIDDEN, 128, 4, Router(2), shared_size=32)
    layer.experts.quantize(format)
    fresh = copy.deepcopy(layer)
    add_lora(layer, 4)
    x, wanted = (testing.random_rows(16, HIDDEN, dtype=torch.float32, seed=seed) for seed in (0, 1))
    optimizer, losses = torch.optim.Adam([each for each in layer.parameters() if each.requires_grad], lr=0.02), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append((layer(x) - wanted).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    save_lora(layer, tmp_path)
    load_lora(fresh, tmp_path)
    assert torch.equal(fresh(x), layer(x))


def test_an_adapter_is_never_left_out_doubled_or_overwritten(tmp_path):
    model = build("mixtral")
    with pytest.raises(ValueError, match="experts_implementation: expected 'turnout'"):
        add_lora(model, 2)
    model = on_turnout(model)
    with pytest.raises(ValueError, match="model: expected one with LoRA"):
        save_lora(model, tmp_path)
    add_lora(model, 2)
    with pytest.raises(ValueError, match="model: expected one without LoRA"):
        add_lora(model, 2)
    save_lora(model, tmp_path)
    with pytest.raises(FileExistsError):
        save_lora(model, tmp_path)
    save_lora(model, tmp_path, overwrite=True)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="experts_implementation: expected 'turnout'"):
        model(TOKENS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora"),
        ({"a_key_of_a_later_peft": 2}, "a_key_of_a_later_peft"),
        ({"lora_B_layout": "diagonal"}, "json: lora_B_layout"),
        ({"peft_version": "new"}, "peft_version"),
        ({"peft_version": "0.18.1"}, "transposed as PEFT 0.18.1 wrote it"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"r": 5}, r"lora_A.weight: expected shape \[20, 128\], got \[8, 128\]"),
        ({"target_parameters": [f"0.{name}" for name in BOTH]}, "4 other tensors"),
        ({"use_rslora": "false"}, "json: use_rslora: expected bool"),
        ({"r": -2}, "json: r: expected a positive number"),
        ({"lora_alpha": float("nan")}, "json: lora_alpha: expected a positive number"),
        ({"target_parameters": None}, "json: target_parameters: expected array, got null"),
        ({"target_parameters": [3]}, r"json: target_parameters\[0\]: expected str"),
        ({"rank_pattern": ["down_proj"]}, "json: rank_pattern: expected object"),
        ({"rank_pattern": {"(down": 2}}, "json: rank_pattern: expected regular expressions"),
        ({"alpha_pattern": {"down_proj": "7"}}, "json: alpha_pattern: expected float"),
    ],
)
def test_a_bad_adapter_leaves_the_model_alone(tmp_path, changes, message):
    model = on_turnout(build("mixtral"))
    source = copy.deepcopy(model)
    add_lora(source, 2)
    save_lora(source, tmp_path)
    edit_json(tmp_path / "adapter_config.json", lambda fields: fields.update(changes))
    with pytest.raises(ValueError, match=message):
        load_lora(model, tmp_path)
    assert all(each.requires_grad and ".adapter." not in name for name, each in model.named_parameters())


@pytest.fixture
def saved(tmp_path):
    """A layer without LoRA, and the same with the adapter that is in `tmp_path`."""
    layer = MoE(HIDDEN, 32, 4, Router(2))
    fresh = copy.deepcopy(layer)
    add_lora(layer, 2, alpha=3)
    disturb(layer)
    save_lora(layer, tmp_path)
    return fresh, layer


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named(tmp_path, saved, file, fault):
    with reports_damage(tmp_path / file, fault):
        load_lora(saved[0], tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_other_tools_save_it(tmp_path, saved, encoding):
    path, x = tmp_path / "adapter_config.json", testing.random_rows(4, HIDDEN, dtype=torch.float32)
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float), indent=1), encoding, newline="\r\n")
    load_lora(saved[0], tmp_path)
    assert torch.equal(saved[0](x), saved[1](x))


def test_wrappers_are_left_out_of_the_saved_names(tmp_path):
    base = build("mixtral", torch.float32)
    model, fresh = on_turnout(base), on_turnout(base)
    add_lora(model, 2)
    disturb(model)
    wrapped = copy.deepcopy(model)
    layers = wrapped.model.layers
    layers[0], layers[1] = torch.compile(layers[0]), checkpoint_wrapper(layers[1])
    save_lora(torch.compile(torch.nn.DataParallel(wrapped)), tmp_path)
    load_lora(fresh, tmp_path)
    assert_same_logits(fresh, model, base)


def test_offloaded_experts_are_refused():
    with pytest.raises(ValueError, match="model: expected one whose experts are in memory"):
        add_lora(MoE(HIDDEN, 32, 4, Router(2), device="meta"), 2)


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_trainer_resumes_with_the_adapter(tmp_path, format):
    def train(**options):
        model = on_turnout(build("mixtral", torch.float32))
        if format is not None:
            quantize_experts(model, format)
        add_lora(model, 2)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True
        )
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 16
        transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        return model.eval()(TOKENS).logits

    torch.testing.assert_close(train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")))
