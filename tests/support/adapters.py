"""Tiny models with PEFT's LoRA, and a tokenizer for them."""

import copy

import peft
import tokenizers
import torch
import transformers

import turnout
from support.tiny_models import VOCABULARY, build
from turnout import testing
from turnout.integrations.transformers import quantize_experts
from turnout.nn import ExpertsModule

TOKENS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
WORDS = [f"w{number}" for number in range(VOCABULARY)]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


def on_turnout(model):
    model = copy.deepcopy(model)
    model.set_experts_implementation("turnout")
    return model


def pair(model_type="qwen3_moe", format=None, **options):
    """An fp32 model on Turnout, and a dense one on transformers' own experts that has the same values."""
    dense = build(model_type, torch.float32)
    ours = on_turnout(dense)
    if format is not None:
        quantize_experts(ours, format, **options)
    for path, module in ours.named_modules():
        if isinstance(module, ExpertsModule):
            experts, theirs = module.as_experts(), dense.get_submodule(path)
            for weight, parameter in ((experts.gate_up, theirs.gate_up_proj), (experts.down, theirs.down_proj)):
                values = turnout.dequantize(weight, dtype=torch.float32)
                parameter.data.copy_(values.mT if theirs.is_transposed else values)
    return ours, dense


def lora_config(**changes):
    return peft.LoraConfig(
        **{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"], "target_parameters": BOTH} | changes
    )


def disturb(model, seed=0):
    """Makes new factors matter."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith(".b") or "lora_B" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits.flatten(0, 1)


def assert_gives(model, expected):
    testing.assert_rows_close(logits(model), expected, limit=1e-4)


def assert_differs(model, other):
    assert (logits(model) - other).norm() > 0.01 * other.norm()
