"""Tiny models of real architectures, written by transformers' `save_pretrained`."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file

import turnout

HIDDEN, VOCABULARY, LAYER = 128, 50, 1
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXTRAL = {"num_local_experts": 4, "intermediate_size": 64}
_QWEN = {"num_experts": 4, "intermediate_size": 32, "moe_intermediate_size": 64}
_DEEPSEEK = {"n_routed_experts": 8, "moe_intermediate_size": 64, "routed_scaling_factor": 2.5}
_GROUPED = _DEEPSEEK | {"n_group": 2, "topk_group": 1, "intermediate_size": 32, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32}
SIZES = {
    "deepseek_v2": _GROUPED | _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _GROUPED | _LATENT,
    "deepseek_v32": _GROUPED | _LATENT | {"index_n_heads": 2},
    "deepseek_v4": _DEEPSEEK
    | {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 1.5, "num_key_value_heads": 1, "head_dim": 64}
    | {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "index_n_heads": 2},
    "glm4_moe": _GROUPED,
    "glm4_moe_lite": _GROUPED | _LATENT,
    "gpt_oss": _MIXTRAL,
    "granitemoe": _MIXTRAL,
    "mixtral": _MIXTRAL,
    "olmoe": {"num_experts": 4, "intermediate_size": 64},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 96},
    "qwen3_moe": _QWEN | {"norm_topk_prob": True},
    "qwen3_next": _QWEN | {"shared_expert_intermediate_size": 96, "layer_types": ["full_attention"] * 2},
}


def build(model_type, dtype=torch.bfloat16, **changes):
    """Weights and biases are large enough for each of them, and each clamp, to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | SIZES[model_type] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif re.search(r"\.(mlp|block_sparse_moe)\.", name):
            tensor.normal_(std=0.3 if name.endswith("bias") else 0.1)
    return model.eval()


def run_block(model, layer, x, token_ids):
    """transformers' own MoE block, in fp32."""
    decoder = model.model.layers[layer]
    block = (decoder.block_sparse_moe if hasattr(decoder, "block_sparse_moe") else decoder.mlp).float()
    with torch.no_grad():
        y = block(x.float()[None], *([token_ids[None]] if model.config.model_type == "deepseek_v4" else []))
    return (y[0] if isinstance(y, tuple) else y)[0]


def save_converted(model, folder, convert, *, original_names=True, **config):
    """Saves the model with each tensor replaced by those of `convert(name, tensor)`."""
    model.save_pretrained(folder, save_original_format=original_names)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= convert(name, tensor.clone())
    model.save_pretrained(folder, state_dict=tensors, save_original_format=False)
    edit_json(folder / "config.json", lambda fields: fields.update(config))


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields, indent=2))


def save_quantized(folder, model_type, format):
    """Saves a model with quantised experts in `folder`, and returns a dense fp32 one that has their values."""
    model = build(model_type, **{"intermediate_size" if model_type == "gpt_oss" else "moe_intermediate_size": 128})

    def convert(name, tensor):
        if model_type == "gpt_oss" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            weight = turnout.quantize(tensor.mT, format)
            return {f"{name}_blocks": weight.data.unflatten(2, (-1, 16)), f"{name}_scales": weight.scale}
        if re.search(r"experts\.\d+\.\w+\.weight", name):
            weight = turnout.quantize(tensor[None], format)
            return {name: weight.data[0], f"{name}_scale_inv": weight.scale[0]}
        return {name: tensor}

    config = {"quant_method": "mxfp4"}
    if format == "fp8_block":  # transformers' own FP8 linear layers would fetch kernels from the hub
        linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        config = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": linear}
    save_converted(model, folder, convert, quantization_config=config)
    return round_experts(model.float(), format)


def round_experts(model, format):
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            values = tensor.mT if model.config.model_type == "gpt_oss" else tensor
            values.copy_(turnout.dequantize(turnout.quantize(values, format), dtype=torch.float32))
    return model
