"""A tiny Qwen3-MoE or gpt-oss on disk, whose routed experts are quantised and whose other layers are not."""

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.engine_kinds import KINDS, checkpoint, random_experts

LAYERS, SIZES = 2, (4, 256, 128)
_BLOCKS = [f"model.layers.{layer}" for layer in range(LAYERS)]
_OTHERS = ["lm_head"] + [
    f"{block}.{name}" for block in _BLOCKS for name in ("mlp.gate", *(f"self_attn.{each}_proj" for each in "qkvo"))
]


def save_model(folder, kind, seed):
    """Gives each layer's experts."""
    count, hidden, intermediate = SIZES
    sizes = {"hidden_size": hidden, "vocab_size": 128}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 128}
    if kind == "gpt_oss":
        sizes |= {"model_type": "gpt_oss", "num_local_experts": count, "intermediate_size": intermediate}
        sizes["swiglu_limit"] = 7.0
    else:
        sizes |= {"model_type": "qwen3_moe", "num_experts": count, "moe_intermediate_size": intermediate}
    config = AutoConfig.for_model(num_hidden_layers=LAYERS, num_experts_per_tok=2, **sizes, **attention)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).bfloat16()
    tensors = {name: tensor for name, tensor in model.state_dict().items() if ".experts." not in name}
    layers = [random_experts(kind, SIZES, seed=LAYERS * seed + layer) for layer in range(LAYERS)]
    for block, experts in zip(_BLOCKS, layers, strict=True):
        stored = _stacked(experts) if kind == "gpt_oss" else checkpoint(kind, experts)
        tensors |= {f"{block}.mlp.experts.{name}": each.contiguous().clone() for name, each in stored}
    config.update({"architectures": [type(model).__name__], "dtype": "bfloat16"})
    if quantization := KINDS[kind].config:
        config.quantization_config = quantization | {"ignore": _OTHERS, "modules_to_not_convert": _OTHERS}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return layers


def _stacked(experts):
    for name, weight in ("gate_up_proj", experts.gate_up), ("down_proj", experts.down):
        yield f"{name}_blocks", weight.data.unflatten(2, (-1, 16))
        yield f"{name}_scales", weight.scale
        yield f"{name}_bias", weight.bias
