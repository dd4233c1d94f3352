"""Tiny models of real architectures, written by transformers' `save_pretrained`."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file

import turnout
from turnout.checkpoints.architectures import MULTIMODAL
from turnout.testing import assert_rows_close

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
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    | {"intermediate_size": 32, "hidden_size_per_layer_input": 0, "head_dim": 32, "global_head_dim": 32},
    "glm4_moe": _GROUPED,
    "glm4_moe_lite": _GROUPED | _LATENT,
    "glm4v_moe_text": _GROUPED,
    "glm5_next_text": _GROUPED | _LATENT | {"swiglu_limit": 1.5, "mlp_layer_types": ["dense", "sparse"]},
    "glm_moe_dsa": _GROUPED | _LATENT | {"index_n_heads": 2},
    "gpt_oss": _MIXTRAL,
    "granitemoe": _MIXTRAL,
    "llama4_text": _MIXTRAL | {"intermediate_size_mlp": 32},
    "minimax": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
    "minimax_m3_vl_text": _MIXTRAL | {"shared_intermediate_size": 96, "swiglu_limit": 1.5, "swiglu_alpha": 1.2},
    "mixtral": _MIXTRAL,
    "nemotron_h": _GROUPED | {"moe_shared_expert_intermediate_size": 96, "layers_block_type": ["moe", "moe"]},
    "olmoe": {"num_experts": 4, "intermediate_size": 64},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 96},
    "qwen3_5_moe_text": _QWEN | {"shared_expert_intermediate_size": 96, "layer_types": ["full_attention"] * 2},
    "qwen3_moe": _QWEN | {"norm_topk_prob": True},
    "qwen3_next": _QWEN | {"shared_expert_intermediate_size": 96, "layer_types": ["full_attention"] * 2},
    "qwen3_vl_moe_text": _QWEN | {"moe_intermediate_size": 96},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_hidden_layers": 1, "num_heads": 2}
_VISION |= {"num_attention_heads": 2, "out_hidden_size": HIDDEN, "projection_intermediate_size": 32}
_BLOCKS = ("block_sparse_moe", "mlp", "feed_forward", "mixer")
_IN_A_BLOCK = re.compile(rf"\.({'|'.join(_BLOCKS)}|router|experts|pre_feedforward_layernorm_2)\.")


def build(model_type, dtype=torch.bfloat16, **changes):
    """Weights and biases are large enough for each of them, and each clamp, to matter."""
    torch.manual_seed(0)
    fields = _COMMON | SIZES[MULTIMODAL.get(model_type, model_type)] | changes
    if model_type in MULTIMODAL:
        vision = _VISION | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
        config = transformers.AutoConfig.for_model(model_type, text_config=fields, vision_config=vision)
        kind = transformers.AutoModelForImageTextToText
    else:
        config, kind = transformers.AutoConfig.for_model(model_type, **fields), transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif _IN_A_BLOCK.search(name):
            tensor.normal_(mean=name.endswith(("scale", "norm_2.weight")), std=0.3 if name.endswith("bias") else 0.1)
    return model.eval()


@torch.no_grad()
def run_block(model, layer, x, token_ids):
    """transformers' own MoE block, in fp32."""
    text = model.get_decoder()
    decoder = getattr(text, "model", text).layers[layer]
    decoder, x = copy.deepcopy(decoder).float(), x.float()
    if hasattr(decoder, "router"):  # Gemma 4 has these steps in its decoder layer
        _, weights, ids = decoder.router(x)
        return decoder.experts(decoder.pre_feedforward_layernorm_2(x), ids, weights)
    block = next(getattr(decoder, name) for name in _BLOCKS if hasattr(decoder, name))
    y = block(x[None], *([token_ids[None]] if model.config.model_type == "deepseek_v4" else []))
    return (y[0] if isinstance(y, tuple) else y).view(x.shape)


def assert_same_block(loaded, model, layer=LAYER, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(40, HIDDEN, generator=generator).to(dtype)
    token_ids = torch.randint(VOCABULARY, (40,), generator=generator)
    assert_rows_close(loaded(x, token_ids=token_ids, precision="high"), run_block(model, layer, x, token_ids))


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
