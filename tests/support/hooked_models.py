"""Every architecture that uses transformers' experts hook, shrunk from its default configuration."""

import importlib
import inspect
import re
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers

import turnout

HIDDEN, VOCABULARY = 128, 64
LAST_LAYER_ON_DISK = {
    **dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"),
    "model.layers.1": "disk",
}
_HOOKED = re.compile(r"^@use_experts_implementation\b[^:]*?^class (\w+)", re.MULTILINE)
EXPERTS_CLASSES = {
    name: path.parent.name
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in _HOOKED.findall(path.read_text(encoding="utf-8"))
}

# Each is set where the configuration has a field of that name.
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 64,
    "swiglu_limit": 1.5,
    "first_k_dense_replace": 0,
    "num_dense_layers": 0,
    "n_group": 1,
    "topk_group": 1,
    "unpadded_vocab_size": VOCABULARY,
    **dict.fromkeys(("index_n_heads", "swa_num_attention_heads", "swa_num_key_value_heads"), 2),
    "use_cache": False,
    "mamba_head_dim": 64,
    **dict.fromkeys(("mamba_num_heads", "mamba_n_heads", "n_groups", "linear_num_heads"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("ssm_state_size", "mamba_d_state", "chunk_size", "mamba_chunk_size"), 16),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size", "dense_intermediate_size"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts"), 2),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "o_lora_rank"), 32),
}
_SPARSE = {"mlp_layer_types": ["sparse"] * 2}
_CHANGES = {
    "beam": _SPARSE,
    "deepseek_ocr2": _SPARSE,
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [64, 64], "hidden_size": 256},
    "flint": {"mlp_only_layers": []},
    "gemma4": {"enable_moe_block": True, "vocab_size_per_layer_input": VOCABULARY},
    "glm4v_moe": {"hidden_size": 256},
    "glm5_next": _SPARSE,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1, "ffn_hidden_size": 64, "expert_ffn_hidden_size": 64, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen3_omni_moe": {"shared_expert_intermediate_size": 64},
    "step3p7": _SPARSE | {"swiglu_limits": [1.5, 2.0], "sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}
_MODELS = {
    "OpenAIPrivacyFilterExperts": "OpenAIPrivacyFilterForTokenClassification",
    "Qwen3OmniMoeTalkerTextExperts": "Qwen3OmniMoeTalkerModel",
}


def build(experts_class, dtype=torch.float32):
    """The smallest model around those experts. Their weights are large enough for each bias and clamp to matter."""
    folder = EXPERTS_CLASSES[experts_class]
    source = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    model_class = getattr(source, _MODELS.get(experts_class) or _text_model(source))
    config_class = inspect.signature(model_class.__init__).parameters["config"].annotation
    config_class = config_class if config_class is not inspect.Parameter.empty else model_class.config_class
    fields = inspect.signature(config_class.__init__).parameters
    sizes = {name: size for name, size in _SIZES.items() if name in fields}
    if "qk_rope_head_dim" in fields:
        sizes.pop("head_dim", None)
    if dtype != torch.float32:
        sizes.pop("swiglu_limit", None)  # rounding moves values across a tight clamp, where the gradient jumps
    torch.manual_seed(0)
    config = config_class(**sizes | _CHANGES.get(folder, {}))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in model_class(config).parameters())
    assert size < 10**7, f"{folder} needs sizes of its own here: it has {size} parameters"
    model = model_class._from_config(config, dtype=dtype, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).topk(tensor.shape[1]).indices)
        elif re.search(r"\b(experts|gate|router)\.", name) and tensor.is_floating_point():
            tensor.normal_(std=0.3 if name.endswith("bias") else 0.1)
    assert any(type(module).__name__ == experts_class for module in model.modules())
    return model.eval()


def _text_model(source):
    names = [name for name in vars(source) if getattr(getattr(source, name), "__module__", None) == source.__name__]
    return next(name for ending in ("ForCausalLM", "TextModel") for name in names if name.endswith(ending))


@contextmanager
def on_our_kernels(device):
    """Fails on a GPU unless one of Turnout's kernels runs inside."""
    if device.type == "cpu":
        yield
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield
        torch.cuda.synchronize()
    sources = "".join(path.read_text(encoding="utf-8") for path in Path(turnout.__file__).parent.rglob("*.py"))
    ran = {event.name for event in profile.events()}
    assert ran & set(re.findall(r"\.jit\b[^:]*?^def (\w+)", sources, re.MULTILINE)), ran


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())
