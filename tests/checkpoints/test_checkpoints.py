"""`load_experts`, against transformers' own reading of the same files."""

import json
import shutil

import pytest
import torch
import transformers

import turnout
from support.damage import FAULTS, reports_damage
from support.stored import EXPERT, FP8, INDEX, fp8_codes, mxfp4_codes, to_fp8
from support.tiny_models import HIDDEN, LAYER, assert_same_block, build, edit_json, save_converted
from turnout import testing
from turnout.weights import projections


def dequantised_by_transformers(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True  # with a GPU in sight, it would keep the codes
    options = {"config": config, "dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "mixtral"])
def test_fp8_blocks(tmp_path, model_type):
    save_converted(build(model_type), tmp_path, to_fp8, quantization_config=FP8)
    loaded = turnout.load_experts(tmp_path, LAYER)
    assert (loaded.experts.gate_up.format, loaded.experts.gate_up.block) == ("fp8_block", (32, 32))
    assert_same_block(loaded, dequantised_by_transformers(tmp_path))


@pytest.mark.parametrize("original_names", [True, False], ids=["original", "stacked"])
def test_fp8_with_partial_blocks(tmp_path, original_names):
    model, values = build("qwen3_moe", moe_intermediate_size=48), {}

    def convert(name, tensor):
        converted = to_fp8(name, tensor)
        if len(converted) == 2:
            codes, scale = converted.values()
            spread = scale.repeat_interleave(32, -2).repeat_interleave(32, -1)
            values[name] = (codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]).bfloat16()
            converted[name + "_scale_inv"] = scale.bfloat16()
        return converted

    save_converted(model, tmp_path / "fp8", convert, original_names=original_names, quantization_config=FP8)
    save_converted(model, tmp_path / "bf16", lambda n, t: {n: values.get(n, t)}, original_names=original_names)
    loaded = turnout.load_experts(tmp_path / "fp8", LAYER)
    assert isinstance(loaded.experts.gate_up, tuple) == original_names
    assert_same_block(loaded, dequantised_by_transformers(tmp_path / "bf16"))


def test_gpt_oss_in_mxfp4(tmp_path):
    def convert(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: tensor}
        codes, scale = mxfp4_codes(*tensor.mT.shape)
        return {name + "_blocks": codes.unflatten(2, (-1, 16)), name + "_scales": scale}

    save_converted(build("gpt_oss"), tmp_path, convert, quantization_config={"quant_method": "mxfp4"})
    loaded = turnout.load_experts(tmp_path, LAYER)
    assert loaded.experts.gate_up.format == "mxfp4"
    assert_same_block(loaded, dequantised_by_transformers(tmp_path))


@pytest.mark.parametrize("original_names", [True, False], ids=["original", "stacked"])
def test_mxfp8_has_bytes_for_scales(tmp_path, original_names):
    model, values = build("qwen3_moe"), {}

    def convert(name, tensor):
        if not EXPERT.search(name):
            return {name: tensor}
        codes = fp8_codes(tensor)[0]
        scale = torch.randint(122, 125, (*tensor.shape[:-1], tensor.shape[-1] // 32), dtype=torch.uint8)
        values[name] = codes.float() * (scale - 127.0).exp2().repeat_interleave(32, -1)
        return {name: codes, name + "_scale_inv": scale}

    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    save_converted(model, tmp_path, convert, original_names=original_names, quantization_config=config)
    loaded = turnout.load_experts(tmp_path, LAYER)
    assert loaded.experts.gate_up.block == (1, 32)
    if not original_names:  # transformers leaves out the scales of stacks
        save_converted(model, tmp_path, lambda n, t: {n: values.get(n, t)}, original_names=False)
    assert_same_block(loaded, dequantised_by_transformers(tmp_path))


@pytest.mark.parametrize(("suffix", "shape", "block"), [("_scale", (), (160, 128)), ("_scale_inv", (2, 1), (128, 128))])
def test_fp8_whose_config_gives_no_block(tmp_path, suffix, shape, block):
    """AutoFP8 writes a scale for each tensor."""
    model, values = build("mixtral", intermediate_size=160), {}

    def convert(name, tensor):
        if not EXPERT.search(name):
            return {name: tensor}
        codes, scale = fp8_codes(tensor, 128 if shape else 256)
        values[name] = codes.float() * (
            scale.kron(torch.ones(128, 128))[: len(codes), : codes.shape[1]] if shape else scale
        )
        scale = scale if shape else scale.reshape(())
        return {name: codes, name + suffix: scale, name.replace("weight", "input_scale"): torch.ones(())}

    save_converted(model, tmp_path / "fp8", convert, quantization_config={"quant_method": "fp8"})
    save_converted(model, tmp_path / "values", lambda name, tensor: {name: values.get(name, tensor)})
    loaded = turnout.load_experts(tmp_path / "fp8", LAYER)
    assert projections(loaded.experts)[0].block == block
    assert_same_block(loaded, dequantised_by_transformers(tmp_path / "values"))


@pytest.mark.parametrize("layer", [0, 1], ids=["by-token-id", "by-score"])
def test_deepseek_v4_as_released(tmp_path, layer):
    names = []

    def convert(name, tensor):
        name = name.removeprefix("model.")
        names.append(name)
        if not EXPERT.search(name):
            return {name: tensor}
        if "shared" in name:
            codes, scale = fp8_codes(tensor)
            scale = scale.to(torch.float8_e8m0fnu)
        else:
            codes, scale = mxfp4_codes(*tensor.shape)
            codes, scale = codes.view(torch.int8), scale.view(torch.float8_e8m0fnu)
        return {name: codes, name.removesuffix("weight") + "scale": scale}

    config = {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"}
    save_converted(build("deepseek_v4"), tmp_path, convert, **config)
    assert {"layers.0.ffn.experts.7.w3.weight", "layers.0.ffn.gate.tid2eid", "layers.1.ffn.gate.bias"} <= set(names)
    loaded = turnout.load_experts(tmp_path, layer)
    assert (loaded.experts.down.format, loaded.experts.shared.down.format) == ("mxfp4", "fp8_block")
    assert_same_block(loaded, dequantised_by_transformers(tmp_path), layer)
    if layer == 0:
        with pytest.raises(ValueError, match="token_ids"):
            loaded(torch.zeros(1, HIDDEN, dtype=torch.bfloat16))
    edit_json(tmp_path / "config.json", lambda fields: fields.pop("expert_dtype"))
    assert torch.equal(turnout.load_experts(tmp_path, layer).experts.down.data, loaded.experts.down.data)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


def shards_of_block(folder):
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    return sorted({file for name, file in files.items() if f"layers.{LAYER}.mlp." in name})


def test_needs_only_the_layers_shards_and_keeps_no_hold_on_them(saved, folder):
    needed = shards_of_block(folder)
    others = [path for path in folder.glob("*.safetensors") if path.name not in needed]
    assert len(needed) > 1 and others
    for path in others:
        path.unlink()
    loaded = turnout.load_experts(folder, LAYER)
    for name in needed:
        (folder / name).write_bytes(bytes((folder / name).stat().st_size))
    assert_same_block(loaded, saved[1])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_device(folder, device):
    loaded = turnout.load_experts(folder, LAYER, device=device)
    tensors = (loaded.experts.gate_up.data, loaded.experts.shared.down.data, loaded.router_weight, loaded.choice_bias)
    assert {tensor.device.type for tensor in tensors} == {device}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_as_windows_saves_it(saved, folder, encoding):
    for path in (folder / "config.json", folder / INDEX):
        text = json.dumps(json.loads(path.read_text()) | {"_name_or_path": "C:\\José"}, indent="\t", ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert_same_block(turnout.load_experts(folder, LAYER), saved[1])


@pytest.mark.parametrize("file", ["config.json", INDEX])
def test_json_that_is_not_unicode(folder, file):
    fields = json.loads((folder / file).read_text()) | {"_name_or_path": "C:\\José"}
    (folder / file).write_text(json.dumps(fields, ensure_ascii=False), encoding="cp1252")
    with pytest.raises(ValueError, match=f"{file}: not Unicode text; save it as UTF-8"):
        turnout.load_experts(folder, LAYER)


@pytest.mark.parametrize("shard_size", ["150KB", "1GB"])
def test_the_config_may_name_the_weights(saved, tmp_path, shard_size):
    build("deepseek_v3", num_hidden_layers=3, n_shared_experts=2).save_pretrained(tmp_path)
    saved[1].save_pretrained(tmp_path, variant="tuned", max_shard_size=shard_size)
    name = "model.tuned.safetensors"
    if not (tmp_path / name).exists():
        name = next(tmp_path.glob("*index*")).rename(tmp_path / "tuned.safetensors.index.json").name
    edit_json(tmp_path / "config.json", lambda fields: fields.update(transformers_weights=name))
    assert (tmp_path / "model.safetensors").exists()
    assert_same_block(turnout.load_experts(tmp_path, LAYER), saved[1])


@pytest.mark.parametrize("file", ["config.json", INDEX, "shard"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named(folder, file, fault):
    with reports_damage(folder / (shards_of_block(folder)[-1] if file == "shard" else file), fault):
        turnout.load_experts(folder, LAYER)


def test_whole_numbers_may_have_a_point(saved, folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert_same_block(turnout.load_experts(folder, LAYER), saved[1])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([], "the top level: expected object"),
        ({}, "weight_map: missing"),
        ({"weight_map": ["a"]}, "weight_map: expected object"),
        ({"weight_map": {"a": 1}}, "weight_map: expected str, got int"),
        ({"weight_map": {}}, "none of its 0 tensors is the router"),
    ],
)
def test_an_index_of_the_wrong_form(folder, index, message):
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match=f"{INDEX}: {message}"):
        turnout.load_experts(folder, LAYER)


def test_autocast_does_not_round_the_logits(saved):
    loaded, x = turnout.load_experts(saved[0], LAYER), testing.random_rows(200, HIDDEN)
    expected = loaded(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(loaded(x), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type: 'llama' is not supported; expected one of deepseek_v2"),
        ({"hidden_act": "mish"}, "hidden_act: 'mish' is not supported"),
        ({"scoring_func": "softmax"}, "scoring_func: 'softmax' is not supported"),
        ({"num_experts_per_tok": None}, "num_experts_per_tok: expected int, got null"),
        ({"num_experts_per_tok": 2.5}, "num_experts_per_tok: expected int, got float"),
        ({"num_experts_per_tok": 9}, "does not fit the 8 experts stored .*top_k"),
        ({"n_group": 3}, "does not fit the 8 experts stored .*num_groups"),
        ({"routed_scaling_factor": float("nan")}, "expected a finite number"),
        ({"quantization_config": FP8 | {"weight_block_size": ["128", 128]}}, r"weight_block_size\[0\]: expected int"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob: expected bool or null, got str"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method: 'hqq' is not supported"),
        ({"quantization_config": {"bits": 4}}, r"quantization_config\.quant_method: missing"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights: expected a safetensors file"),
        ({"transformers_weights": "model.bin"}, "transformers_weights: expected a safetensors file"),
        ({"model_type": "kimi_k25"}, "text_config: expected object, got null"),
        ({"model_type": "kimi_k25", "text_config": {"model_type": "llama"}}, "model_type: 'llama' is not supported"),
        ({"model_type": "gemma4", "text_config": {}}, r"text_config\.top_k_experts: missing"),
        ({"model_type": "nemotron_h", "moe_latent_size": 64}, "moe_latent_size: .* not supported"),
    ],
)
def test_a_config_that_would_need_a_guess_is_refused(folder, changes, message):
    edit_json(folder / "config.json", lambda fields: fields.update(changes))
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        turnout.load_experts(folder, LAYER)


@pytest.mark.parametrize("name", ["experts.5.up_proj.weight", "shared_experts.down_proj.weight", "gate.e_score"])
def test_a_missing_tensor_is_named(folder, name):
    def forget(index):
        index["weight_map"] = {key: file for key, file in index["weight_map"].items() if name not in key}

    edit_json(folder / INDEX, forget)
    with pytest.raises(ValueError, match=rf"{INDEX}: model\.layers\.1\.mlp\.{name}.*no such tensor"):
        turnout.load_experts(folder, LAYER)


def test_an_index_that_points_at_the_wrong_shard(folder):
    name, wrong = f"model.layers.{LAYER}.mlp.gate.weight", shards_of_block(folder)[0]
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({name: wrong}))
    with pytest.raises(ValueError, match=f"{wrong}: cannot read {name}"):
        turnout.load_experts(folder, LAYER)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda n, t: {n: t, n + "_zeros": t.clone()}, "weight_zeros: a tensor that this format is not known"),
        (lambda n, t: {n: t[:1] if ".3." in n else t}, r"3\.w2: expected .*\[128, 64\].* got .*\[1, 64\]"),
        (lambda n, t: {n: t, n.replace("w2", "w4"): t.clone()}, "w4.weight: a tensor that this architecture is not"),
        (lambda n, t: {n: t.to(torch.float8_e4m3fn)}, "codes without their scales"),
        (to_fp8, "config.json gives no quantization_config"),
    ],
)
def test_tensors_that_cannot_be_used_are_refused(tmp_path, convert, message):
    save_converted(build("mixtral"), tmp_path, lambda n, t: convert(n, t) if "w2" in n else {n: t})
    with pytest.raises(ValueError, match=message):
        turnout.load_experts(tmp_path, LAYER)


def test_bad_arguments(folder):
    for layer in (0, 3):  # dense, and past the end
        with pytest.raises(ValueError, match=rf"layer: expected one that has experts in .* \(1, 2\), got {layer}"):
            turnout.load_experts(folder, layer)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        turnout.load_experts(folder / "nothing", LAYER)
    with pytest.raises(NotADirectoryError, match="expected the folder"):
        turnout.load_experts(folder / "config.json", LAYER)
    with pytest.raises(ValueError, match="revision"):
        turnout.load_experts(folder, LAYER, revision="main")
