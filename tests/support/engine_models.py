"""A tiny Qwen3-MoE on disk, whose routed experts are quantised and whose other layers are not."""

import torch
from safetensors.torch import save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from support.engine_kinds import KINDS, checkpoint, random_experts

LAYERS, SIZES = 2, (4, 256, 128)
_BLOCKS = [f"model.layers.{layer}" for layer in range(LAYERS)]
_OTHERS = ["lm_head"] + [
    f"{block}.{name}" for block in _BLOCKS for name in ("mlp.gate", *(f"self_attn.{each}_proj" for each in "qkvo"))
]


def save_model(folder, kind, seed):
    """Gives each layer's experts."""
    count, hidden, intermediate = SIZES
    sizes = {"num_experts": count, "hidden_size": hidden, "moe_intermediate_size": intermediate, "vocab_size": 128}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 128}
    config = Qwen3MoeConfig(num_hidden_layers=LAYERS, num_experts_per_tok=2, norm_topk_prob=True, **sizes, **attention)
    torch.manual_seed(seed)
    whole = Qwen3MoeForCausalLM(config).bfloat16().state_dict()
    tensors = {name: tensor for name, tensor in whole.items() if ".experts." not in name}
    layers = [random_experts(kind, SIZES, seed=LAYERS * seed + layer) for layer in range(LAYERS)]
    for block, experts in zip(_BLOCKS, layers, strict=True):
        tensors |= {
            f"{block}.mlp.experts.{name}": each.contiguous().clone() for name, each in checkpoint(kind, experts)
        }
    config.update({"architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"})
    if quantization := KINDS[kind].config:
        config.quantization_config = quantization | {"ignore": _OTHERS, "modules_to_not_convert": _OTHERS}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return layers
