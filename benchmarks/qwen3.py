"""Qwen3-30B-A3B in transformers, with random weights and 8 of its 48 layers."""

from typing import Any

import torch
import transformers
from harness import DEVICE
from layers import QWEN3

from turnout.integrations.transformers import quantize_experts, register

SIZES = {
    "vocab_size": 151936,
    "hidden_size": QWEN3.hidden,
    "moe_intermediate_size": QWEN3.intermediate,
    "num_experts": QWEN3.experts,
    "num_experts_per_tok": QWEN3.router.top_k,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 8,
}
STOCK = "grouped_mm"  # transformers' default experts


def build(experts: str = "turnout", format: str | None = None, seed: int = 0, **sizes: int) -> Any:
    register()
    torch.manual_seed(seed)
    config = transformers.Qwen3MoeConfig(**SIZES | sizes)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16", experts_implementation=experts)
    if format is not None:
        quantize_experts(model, format)
    return model
