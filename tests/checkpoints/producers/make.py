"""Writes the files beside it, with the producers' own packages. They are heavy, so the tests do without them.

    pip install nvidia-modelopt==0.49.0 auto-round==0.16.1 gptqmodel==7.7.0 autoawq==0.2.9    # apart from the tests
    python make.py

Each file has a tiny model's MoE block as the producer stores it, with config.json and its like in the metadata.
Under "values." it also has the last expert's weights, as the producer expands them.
"""

import importlib.util
import json
import re
import sys
import tempfile
from copy import deepcopy
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, INTERMEDIATE, GROUP = 96, 64, 32
BLOCK = "model.layers.0.mlp"
SHAPES = {"gate_proj": (INTERMEDIATE, HIDDEN), "up_proj": (INTERMEDIATE, HIDDEN), "down_proj": (HIDDEN, INTERMEDIATE)}


def tiny_model(model_type="qwen3_moe"):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "moe_intermediate_size": INTERMEDIATE}
    counts = ("num_local_experts", "num_experts_per_tok", "num_attention_heads", "num_key_value_heads")
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=32, num_hidden_layers=1, head_dim=32, **sizes, **dict.fromkeys(counts, 2)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    model.config.architectures = [type(model).__name__]
    return model


def read(folder):
    files = {path.name: path.read_text() for path in Path(folder).glob("*.json") if re.match("config|hf_", path.name)}
    tensors = {name: each for path in Path(folder).glob("*.safetensors") for name, each in load_file(path).items()}
    return files, {name: each.clone() for name, each in tensors.items() if re.search(r"\.(mlp|feed_forward)\.", name)}


def unquantised():
    with tempfile.TemporaryDirectory() as folder:
        tiny_model().save_pretrained(folder)
        return read(folder)


def write(name, files, tensors, values):
    tensors = tensors | {f"values.{linear}.weight": each for linear, each in values.items()}
    save_file(
        {key: each.contiguous() for key, each in tensors.items()},
        Path(__file__).with_name(f"{name}.safetensors"),
        files,
    )


def last_expert(tensors, linear):
    prefix = f"{BLOCK}.experts.1.{linear}."
    return {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def export_with_modelopt(recipe, model_type="qwen3_moe"):
    from modelopt.torch import export, quantization

    recipe = deepcopy(getattr(quantization, recipe))
    for entry in recipe["quant_cfg"]:
        blocks = entry.get("cfg", {}).get("block_sizes", {})
        blocks.update({axis: GROUP for axis, size in blocks.items() if size == 128})
    model = quantization.quantize(tiny_model(model_type), recipe, lambda model: model(torch.randint(32, (2, 16))))
    with tempfile.TemporaryDirectory() as folder:
        export.export_hf_checkpoint(model, export_dir=folder)
        return read(folder)


def modelopt():
    from modelopt.torch.quantization import qtensor

    def expand(kind, shape, stored, **options):
        options = {"dtype": torch.float32, "scale": stored["weight_scale"], **options}
        return kind(torch.Size(shape), torch.float32, stored["weight"]).dequantize(**options).view(shape).bfloat16()

    def nvfp4(linear, stored):
        options = {"double_scale": stored["weight_scale_2"], "block_sizes": {-1: 16}}
        return expand(qtensor.NVFP4QTensor, SHAPES[linear], stored, **options)

    def fp8(linear, stored):
        return expand(qtensor.FP8QTensor, SHAPES[linear], stored, scale=stored["weight_scale"].view(-1, 1))

    def fp8_blocks(linear, stored):
        options = {"scale": stored["weight_scale"].squeeze(), "block_sizes": {-1: GROUP, -2: GROUP}}
        return expand(qtensor.FP8QTensor, SHAPES[linear], stored, **options)

    def mxfp8(linear, stored):
        return expand(qtensor.MXFP8QTensor, SHAPES[linear], stored)

    def mxfp4(linear, stored):
        options = {"scale": stored["weight_scale"].view(-1, 1), "block_sizes": {-1: 32}}
        return expand(qtensor.MXFP4QTensor, SHAPES[linear], stored, **options)

    def int4(linear, stored):
        """It has no reader for this layout, so these are the values that it was to write."""
        scale = stored["weight_scale"].repeat_interleave(GROUP, 1)
        return ((last_expert(unquantised()[1], linear)["weight"] / scale).round().clamp(-8, 7) * scale).bfloat16()

    for name, recipe, values_of in (
        ("nvfp4", "NVFP4_DEFAULT_CFG", nvfp4),
        ("fp8", "FP8_DEFAULT_CFG", fp8),
        ("fp8-channel", "FP8_PER_CHANNEL_PER_TOKEN_CFG", fp8),
        ("fp8-block", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", fp8_blocks),
        ("mxfp8", "MXFP8_DEFAULT_CFG", mxfp8),
        ("mxfp4", "W4A8_MXFP4_FP8_CFG", mxfp4),
        ("int4", "INT4_BLOCKWISE_WEIGHT_ONLY_CFG", int4),
    ):
        files, tensors = export_with_modelopt(recipe)
        write(
            f"modelopt-{name}", files, tensors, {each: values_of(each, last_expert(tensors, each)) for each in SHAPES}
        )

    files, tensors = export_with_modelopt("NVFP4_DEFAULT_CFG", "llama4_text")

    def from_stack(linear, stack, rows):
        stack = f"model.layers.0.feed_forward.experts.{stack}"
        stored = {"weight": tensors[stack][1].T[rows], "weight_scale": tensors[f"{stack}_weight_scale"][1].T[rows]}
        stored["weight_scale_2"] = tensors[f"{stack}_weight_scale_2"]
        return nvfp4(linear, {name: each.contiguous() for name, each in stored.items()})

    places = [
        ("gate_up_proj", slice(INTERMEDIATE)),
        ("gate_up_proj", slice(INTERMEDIATE, None)),
        ("down_proj", slice(None)),
    ]
    values = {linear: from_stack(linear, *place) for linear, place in zip(SHAPES, places, strict=True)}
    write("modelopt-nvfp4-llama4", files, tensors, values)


def auto_round():
    from auto_round import AutoRound
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    for name, format, sym, reader in (
        ("auto-round", "auto_round", True, qlinear_torch_zp),
        ("auto-round-v2", "auto_round:gptqmodel", False, qlinear_torch),
        ("auto-round-awq", "auto_round:auto_awq", False, None),
        ("auto-round-as-gptq", "auto_gptq", True, qlinear_torch_zp),
    ):
        options = {"bits": 4, "group_size": GROUP, "sym": sym, "iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
        rounder = AutoRound(tiny_model(), transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer), **options)
        with tempfile.TemporaryDirectory() as folder:
            files, tensors = read(rounder.quantize_and_save(folder, format=format)[1])
        values = {}
        for linear, (outputs, inputs) in SHAPES.items():
            if reader is None:
                values[linear] = expand_awq(last_expert(tensors, linear))
            else:
                layer = reader.QuantLinear(4, GROUP, inputs, outputs, False)
                layer.load_state_dict(last_expert(tensors, linear), strict=False)
                values[linear] = layer(torch.eye(inputs, dtype=torch.float16)).T
        write(name, files, tensors, values)


def skip_initialisers(*packages):
    """They import every model that the package knows, and need other versions of transformers."""
    for package in packages:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def pack_each(name, config, pack):
    """Rounds to nearest itself, as these packages need a GPU for that. The first rows have a zero point of 0."""
    (files, tensors), values = unquantised(), {}
    for key in [key for key in tensors if ".experts." in key]:
        linear = torch.nn.Linear(*tensors[key].T.shape, bias=False, dtype=torch.float16)
        weight = tensors.pop(key).float()
        weight[:3] = weight[:3].abs()
        groups = weight.unflatten(1, (-1, GROUP if config["group_size"] > 0 else weight.shape[1]))
        low, high = groups.amin(2).clamp(max=0), groups.amax(2)
        scale = ((high - low) / 15).half()
        zero = (-low / scale).round()
        codes = ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, 15)
        linear.weight.data = ((codes - zero[..., None]) * scale[..., None]).flatten(1).half()
        stored, values[key.split(".")[-2]] = pack(linear, scale, zero.half())
        tensors |= {key.removesuffix("weight") + leaf: each.clone() for leaf, each in stored.items()}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"quantization_config": config}, indent=2)
    write(name, files, tensors, values)


def gptqmodel():
    skip_initialisers("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, format, group in (("gptq-v1", FORMAT.GPTQ, GROUP), ("gptq-v2-rows", FORMAT.GPTQ_V2, -1)):
        config = QuantizeConfig(
            bits=4, group_size=group, sym=False, desc_act=False, format=format, offload_to_disk=False
        )

        def pack(linear, scale, zero, config=config):
            layer = TorchLinear(4, config.group_size, False, False, linear.in_features, linear.out_features)
            layer.pack_original(linear, scale, zero)
            layer.post_init()
            values = layer.dequantize_weight().T
            if config.format == FORMAT.GPTQ:
                convert_gptq_v2_to_v1_format_module(layer, config)
            return layer.state_dict(), values

        pack_each(name, config.to_dict(), pack)


def expand_awq(stored):
    from awq.utils.packing_utils import dequantize_gemm

    return dequantize_gemm(stored["qweight"], stored["qzeros"], stored["scales"], 4, GROUP).T


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM

    def pack(linear, scale, zero):
        stored = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scale.T, zeros=zero.T).state_dict()
        return stored, expand_awq(stored)

    pack_each("awq", AwqConfig(q_group_size=GROUP, modules_to_not_convert=["mlp.gate"]).to_transformers_dict(), pack)


if __name__ == "__main__":
    skip_initialisers("awq", "awq.models", "awq.modules.linear")
    for producer in (modelopt, auto_round, autoawq, gptqmodel):
        if producer.__name__ in sys.argv or len(sys.argv) == 1:
            producer()
