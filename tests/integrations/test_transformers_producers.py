"""Checkpoints that other people's quantisers wrote, through `from_pretrained`."""

import copy
import json
import warnings
from itertools import product
from types import SimpleNamespace

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers.auto import get_hf_quantizer

import turnout
from support.compressed import group, save_compressed
from support.hooked_models import LAST_LAYER_ON_DISK, on_our_kernels
from support.hooked_models import build as build_hooked
from support.producers import FILES, unpack
from support.tiny_models import HIDDEN, VOCABULARY, build, edit_json
from turnout import reference, testing
from turnout.convert.prepare import pack
from turnout.integrations.transformers import register
from turnout.nn import ExpertsModule

register()
TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
INT4 = group("W4A16", "Linear", group_size=32)


def load(folder, **options):
    defaults = {"experts_implementation": "turnout", "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **defaults | options)


def kept_experts(model):
    return {path: module for path, module in model.named_modules() if isinstance(module, ExpertsModule)}


def dense_state(model):
    state = model.state_dict()
    for path, module in kept_experts(model).items():
        state = {key: tensor for key, tensor in state.items() if not key.startswith(f"{path}.")}
        experts = module.as_experts()
        for name, weight in (("gate_up_proj", experts.gate_up), ("down_proj", experts.down)):
            name = "up_proj" if experts.layout == "up" and name == "gate_up_proj" else name
            state[f"{path}.{name}"] = turnout.dequantize(weight, dtype=torch.float32)
    return state


def stock_model(like, state):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return type(like).from_pretrained(None, config=like.config, state_dict=state, **options)


def assert_is_the_dequantised_model(model, source, values):
    """`values` are the producer's own, which it rounds to 16 bits. Returns the dense model with the unrounded ones."""
    ours, dtype = dense_state(model), next(each.dtype for name, each in values.items() if ".experts." in name)
    theirs = stock_model(source, values).state_dict()
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key].to(dtype), theirs[key].to(dtype))] == []
    dense = stock_model(source, ours)
    logits = (each(TOKENS, use_cache=False)[0].flatten(0, 1) for each in (model, dense))
    testing.assert_rows_close(*logits, limit=1e-4)
    return dense


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def qwen():
    return build("qwen2_moe", moe_intermediate_size=128, shared_expert_intermediate_size=128)


@pytest.fixture(scope="module")
def int4(tmp_path_factory, qwen):
    folder = tmp_path_factory.mktemp("int4")
    return folder, save_compressed(qwen, folder, [INT4], ["lm_head"])


@pytest.fixture
def int4_copy(tmp_path, int4):
    for file in int4[0].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path


@pytest.mark.parametrize(
    ("scheme", "format", "bits"),
    [
        (INT4, "int4", 4.5),
        (group("W4A16_ASYM", "Linear", group_size=64), "int4", 4.375),
        (group("NVFP4", "Linear"), "nvfp4", 4.75),
        (group("MXFP4A16", "Linear"), "mxfp4", 4.25),
        (group("FP8", "Linear"), "fp8_block", 8.01),
        (group("FP8_DYNAMIC", "Linear"), "fp8_block", 8.25),
        (group("FP8_BLOCK", "Linear", block_structure=[96, 32]), "fp8_block", 8.04),
    ],
    ids=["int4", "zero-points", "nvfp4", "mxfp4", "fp8-tensor", "fp8-channel", "fp8-partial-blocks"],
)
def test_compressed_tensors(tmp_path, qwen, scheme, format, bits):
    values = save_compressed(qwen, tmp_path, [scheme])
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert [module.as_experts().down.format for module in kept_experts(model).values()] == [format] * 2
    for module in kept_experts(model).values():
        assert 8 * sum(each.nbytes for each in module.parameters()) <= bits * 4 * 3 * 128 * HIDDEN
        assert not any(each.requires_grad for each in module.parameters())
    dense = assert_is_the_dequantised_model(model, qwen, values)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (model, dense)))


def lay_out_whole(name, folder, **config):
    """The files have only an MoE block. Returns a model that gives the rest, and the last expert's values."""
    values, fields = unpack(name, folder, **config), json.loads((folder / "config.json").read_text())
    del fields["quantization_config"]
    torch.manual_seed(0)
    source = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**fields)).half().eval()
    edit_tensors(
        folder, lambda t: t.update({key: each for key, each in source.state_dict().items() if ".mlp." not in key})
    )
    return source, {name: values[f"values.{name}_proj.weight"] for name in ("gate", "up", "down")}


@pytest.mark.parametrize("name", sorted(path.stem for path in FILES.glob("*.safetensors") if "llama4" not in path.stem))
def test_the_other_producers(tmp_path, name):
    source, values = lay_out_whole(name, tmp_path)
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    held, stored = model.model.layers[0].mlp.experts.as_experts(), turnout.load_experts(tmp_path, 0).experts
    assert held.down.is_quantized and held.down.format == stored.down.format
    for weight, expected in ((held.gate_up, torch.cat((values["gate"], values["up"]))), (held.down, values["down"])):
        assert torch.equal(weight.decode(1, expected.dtype), expected)
    assert torch.equal(held.gate_up.decode(0, torch.float32), stored.gate_up.decode(0, torch.float32))
    tokens, dense = TOKENS % 32, stock_model(source, dense_state(model))
    testing.assert_rows_close(model(tokens).logits[0], dense(tokens).logits[0], limit=1e-4)
    assert torch.equal(*(each.generate(tokens, max_new_tokens=2) for each in (model, dense)))

    expanded = load(tmp_path, quantization_config={"dequantize": True})
    assert all(torch.equal(each, dense.state_dict()[key]) for key, each in expanded.state_dict().items())

    model = load(tmp_path, dtype="auto")
    turnout.nn.add_lora(model, 2)
    model(tokens, labels=tokens).loss.backward()
    assert all(factors.b.grad.any() for factors in model.model.layers[0].mlp.experts.adapter.values())
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(tmp_path / "saved")
    saved, before = dense_state(load(tmp_path / "saved")), dense_state(model)
    assert all(torch.equal(each, before[key].float()) for key, each in saved.items())


def test_older_exports_of_modelopt_and_the_zero_biases_of_autogptq(tmp_path):
    lay_out_whole("modelopt-fp8", tmp_path)
    expected = load(tmp_path)(TOKENS % 32).logits
    edit_tensors(tmp_path, lambda t: t.update({"model.layers.0.mlp.experts.1.up_proj.bias": torch.zeros(64)}))
    edit_json(tmp_path / "config.json", lambda fields: fields["quantization_config"].pop("quant_method"))
    assert torch.equal(load(tmp_path)(TOKENS % 32).logits, expected)
    edit_json(tmp_path / "config.json", lambda fields: fields.pop("quantization_config"))
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(
        tmp_path.parent, subfolder=tmp_path.name, experts_implementation="turnout", dtype=torch.float32
    )
    assert torch.equal(model(TOKENS % 32).logits, expected)
    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(ValueError, match="no known quantization_config"):  # the codes would pass for weights
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "deepseek_v4", "nemotron_h"])
def test_other_names_for_the_experts(tmp_path, model_type):
    source = build(model_type)
    values = save_compressed(source, tmp_path, [group("NVFP4A16")])
    model = load(tmp_path)
    assert kept_experts(model)
    assert_is_the_dequantised_model(model, source, values)


def test_a_config_within_the_text_config(tmp_path):
    source = build("kimi_k25")
    values = save_compressed(source, tmp_path, [INT4], [r"re:^(?!.*\.experts)"])
    edit_json(
        tmp_path / "config.json", lambda f: f["text_config"].update(quantization_config=f.pop("quantization_config"))
    )
    model = type(source).from_pretrained(tmp_path, experts_implementation="turnout", dtype=torch.float32)
    assert kept_experts(model)
    assert_is_the_dequantised_model(model, source, values)


def save_split(model, folder, groups, ignore=()):
    """As llm-compressor saves a model whose own checkpoint has stacks: with a linear layer for each projection."""
    state, tensors, places = copy.deepcopy(model.state_dict()), {}, {}
    for key, tensor in state.items():
        path, _, name = key.rpartition(".")
        if not path.endswith(".experts"):
            tensors[key] = tensor
            continue
        linears = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        for expert, matrix in enumerate(tensor):
            for linear, rows in zip(linears, matrix.chunk(len(linears)), strict=True):
                places[f"{path}.{expert}.{linear}.weight"] = rows

    def save(folder):
        model.config.save_pretrained(folder)
        save_file({key: each.clone() for key, each in (tensors | places).items()}, folder / "model.safetensors")

    values = save_compressed(SimpleNamespace(save_pretrained=save), folder, groups, ignore)
    for key, rows in places.items():
        rows.copy_(values[key])
    return state


@pytest.mark.parametrize("name", ["GraniteMoeExperts", "Gemma4TextExperts", "Qwen3OmniMoeThinkerTextExperts"])
def test_stacks_that_the_quantiser_split(tmp_path, name):
    """Layer 0 is split too, but left unquantised."""
    source = build_hooked(name, torch.bfloat16)
    values = save_split(source, tmp_path, [group("W4A16", r"re:.*layers\.1\..*experts", group_size=32)])
    model = type(source).from_pretrained(tmp_path, experts_implementation="turnout", dtype=torch.float32)
    assert len(kept_experts(model)) == 1
    assert_is_the_dequantised_model(model, source, values)


def test_granite_with_its_stacks_whole(tmp_path):
    def stack(tensors):
        for block, part in product((f"model.layers.{n}.block_sparse_moe" for n in (0, 1)), ("weight", "weight_scale")):
            gate, up, down = (
                torch.stack([tensors.pop(f"{block}.experts.{expert}.{name}_proj.{part}") for expert in range(4)])
                for name in ("gate", "up", "down")
            )
            tensors |= {f"{block}.input_linear.{part}": torch.cat((gate, up), 1), f"{block}.output_linear.{part}": down}

    source = build("granitemoe")
    values = save_split(source, tmp_path, [group("FP8_DYNAMIC", "Linear")], ["re:.*(attn|router|head)"])
    edit_tensors(tmp_path, stack)
    model = load(tmp_path)
    assert len(kept_experts(model)) == 2
    assert_is_the_dequantised_model(model, source, values)


def test_compiles_as_one_graph(int4):
    torch.compiler.reset()
    block, x = load(int4[0]).model.layers[1].mlp, testing.random_rows(9, HIDDEN, dtype=torch.float32)[None]
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


def test_loads_again_with_the_config_of_a_loaded_model(int4):
    model = load(int4[0], device_map="auto", max_memory={"cpu": "1GiB"})
    assert torch.equal(load(int4[0], config=model.config)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("preset", ["W4A16_ASYM", "NVFP4", "MXFP4", "FP8_DYNAMIC"])
def test_in_16_bits(tmp_path, monkeypatch, device, preset, dtype):
    if device.type == "cpu":
        monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    save_compressed(build("mixtral", intermediate_size=128), tmp_path, [group(preset)])
    model = load(tmp_path, dtype=dtype, device_map=device)
    assert {each.dtype for name, each in model.named_parameters() if ".experts." not in name} == {dtype}
    module, exact = (each.model.layers[1].mlp.experts for each in (model, load(tmp_path)))
    assert device.type != "cpu" or module.as_experts().down.format.endswith("_packed") == ("FP8" not in preset)
    x, routing = testing.random_rows(9, HIDDEN).to(dtype), turnout.route(testing.random_rows(9, 4), turnout.Router(2))
    with on_our_kernels(device), torch.no_grad():
        y = module(*(each.to(device) for each in (x, routing.expert_ids, routing.weights)))
        assert model.generate(TOKENS[:1].to(device), max_new_tokens=2, min_new_tokens=2).shape == (1, 14)
    expected = reference.apply_experts(x, routing, exact.as_experts())
    testing.assert_rows_close(y.cpu(), expected, limit=0.08 if "FP8" in preset else 0.01)


@pytest.mark.parametrize("when", ["while loading", "afterwards"])
@pytest.mark.parametrize("preset", ["W4A16_ASYM", "NVFP4", "FP8_DYNAMIC"])
def test_offloading(tmp_path, monkeypatch, qwen, preset, when):
    monkeypatch.setattr("turnout.nn.experts.prepare", pack)
    save_compressed(qwen, tmp_path, [group(preset, "Linear")])
    model = load(tmp_path, dtype=torch.bfloat16)
    expected = model(TOKENS).logits
    if when == "afterwards":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        model = load(tmp_path, dtype=torch.bfloat16, device_map=LAST_LAYER_ON_DISK, offload_folder=tmp_path / "offload")
    assert all(each.is_meta for each in model.model.layers[1].parameters())
    assert torch.equal(model(TOKENS).logits, expected)


def test_lora_is_trained_resumed_saved_and_read_by_peft(tmp_path, qwen, int4):
    def train(**options):
        torch.manual_seed(0)
        model = load(int4[0])
        turnout.nn.add_lora(model, 2)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=6, save_steps=2, learning_rate=0.01, use_cpu=True
        )
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 48
        transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        return model.eval()

    model, fresh = train(), load(int4[0])
    dense, logits = stock_model(qwen, dense_state(fresh)), model(TOKENS).logits.flatten(0, 1)
    assert model(TOKENS[:1], labels=TOKENS[:1]).loss < 0.95 * fresh(TOKENS[:1], labels=TOKENS[:1]).loss
    resumed = train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed(TOKENS).logits.flatten(0, 1), logits)
    turnout.nn.save_lora(model, tmp_path / "adapter")
    turnout.nn.load_lora(fresh, tmp_path / "adapter")
    assert torch.equal(fresh(TOKENS).logits.flatten(0, 1), logits)
    theirs = peft.PeftModel.from_pretrained(dense, tmp_path / "adapter")
    testing.assert_rows_close(logits, theirs(input_ids=TOKENS).logits.flatten(0, 1), limit=1e-4)

    assert torch.equal(load(tmp_path / "checkpoint-6")(TOKENS).logits.flatten(0, 1), logits)


def test_pefts_lora_on_the_expanded_attention(tmp_path, int4):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(load(int4[0], dtype=torch.bfloat16)), config)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)
    model.save_pretrained(tmp_path)
    again = load(int4[0], dtype=torch.bfloat16).to(torch.float32)
    again.load_adapter(tmp_path)
    torch.testing.assert_close(again(TOKENS).logits, model(input_ids=TOKENS).logits)


def test_a_model_is_saved_over_its_source(int4_copy):
    model = load(int4_copy)
    expected = model(TOKENS).logits
    model.save_pretrained(int4_copy)
    for each in (model, copy.deepcopy(model), load(int4_copy)):
        assert torch.equal(each(TOKENS).logits, expected)
    model.config.save_pretrained(int4_copy)  # by itself, it does not know how the tensors are stored
    with pytest.raises(ValueError, match="has no `quant_method`"):  # transformers' own step, as without Turnout
        get_hf_quantizer(transformers.AutoConfig.from_pretrained(int4_copy), None, None, True, {})


@pytest.mark.parametrize("option", [{"dequantize": True}, transformers.CompressedTensorsConfig(dequantize=True)])
def test_dequantize_gives_an_ordinary_model(tmp_path, qwen, int4, option):
    model = load(int4[0], quantization_config=option)
    assert not kept_experts(model)
    dense = assert_is_the_dequantised_model(model, qwen, int4[1])
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path, experts_implementation="eager")(TOKENS).logits, dense(TOKENS).logits)


def test_shards_and_a_base_model(int4_copy, int4):
    tensors = {key: each.clone() for key, each in load_file(int4_copy / "model.safetensors").items()}
    (int4_copy / "model.safetensors").unlink()
    files = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, int4_copy / file)
    (int4_copy / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    base = transformers.AutoModel.from_pretrained(int4_copy, experts_implementation="turnout", dtype=torch.float32)
    assert len(kept_experts(base)) == 2
    assert torch.equal(base(TOKENS)[0], load(int4[0]).model(TOKENS)[0])


def test_models_that_turnout_does_not_run_are_left_to_transformers(tmp_path, int4):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    save_compressed(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)), tmp_path, [INT4]
    )
    for model in (load(tmp_path), load(int4[0], experts_implementation="eager")):
        assert type(model.hf_quantizer).__module__.startswith("transformers")


EXPERT = "model.layers.1.mlp.experts.2"


def without(prefix):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(f"{EXPERT}.up_proj"), "gate_up_proj of expert 2 is missing"),
        (without("model.layers.1.mlp.experts."), r"layers\.1\.mlp\.experts\.down_proj: not in the checkpoint"),
        (without(f"{EXPERT}.up_proj.weight_scale"), rf"{EXPERT}\.up_proj: .*weight_scale: no such tensor"),
        (lambda t: t.update({f"{EXPERT}.up_proj.bias": torch.ones(128)}), "up_proj: has a bias"),
        (lambda t: t.update({f"{EXPERT}.up_proj.weight_g_idx": torch.arange(128).int() % 4}), "act-order"),
        (lambda t: t.update({f"{EXPERT}.down_proj.pre_quant_scale": torch.ones(128)}), "pre_quant_scale"),
        (lambda t: t.update({f"{EXPERT}.down_proj.weight_scale": torch.ones(128, 4)}), "as the first expert is"),
        (lambda t: t.update({"model.layers.1.mlp.experts.down_proj_weight_scale": torch.ones(1)}), "not as a linear"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(int4_copy, change, message):
    edit_tensors(int4_copy, change)
    with pytest.raises(ValueError, match=message):
        load(int4_copy)


def weights_of(config):
    return config["quantization_config"]["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: weights_of(config).update(num_bits=8), "'8-bit int' is not supported"),
        (lambda config: weights_of(config).update(actorder="group"), "act-order"),
        (lambda config: weights_of(config).update(num_bits="4"), r"config\.json: .*num_bits"),
        (lambda config: config.update(num_experts=3), "expected 3 experts"),
        (lambda config: config.update(moe_intermediate_size=64), r"expected shape \[1, 128, 128\], by the config"),
        (lambda config: config.pop("quantization_config"), "no known quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(int4_copy, change, message):
    edit_json(int4_copy / "config.json", change)
    with pytest.raises(ValueError, match=message):
        load(int4_copy)


def test_two_formats_in_one_expert_can_only_be_expanded(tmp_path, qwen):
    values = save_compressed(qwen, tmp_path, [INT4, group("FP8", "re:.*down_proj")])
    with pytest.raises(ValueError, match=r"two formats within one expert .*dequantize"):
        load(tmp_path)
    assert_is_the_dequantised_model(load(tmp_path, quantization_config={"dequantize": True}), qwen, values)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"use_kernels": True}, "use_kernels"),
        ({"quantization_config": transformers.CompressedTensorsConfig(use_optimized_inference=True)}, "optimized"),
    ],
)
def test_options_that_are_not_built_are_refused(int4, options, name):
    with pytest.raises(NotImplementedError, match=name):
        load(int4[0], **options)
