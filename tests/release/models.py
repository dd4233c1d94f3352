"""Tiny models whose files are recorded. The release builds them to save, and today's code builds them to load."""

import sys
from functools import partial

import torch
import transformers

import turnout
from turnout import nn, testing
from turnout.integrations.transformers import quantize_experts, register

EXPERTS, VOCABULARY = 3, 8
ROUTER = turnout.Router(2)
GPT_OSS = {"layout": "interleaved", "bias": True, "activation": turnout.Activation("gpt_oss", limit=1.0)}


def experts(size=32, count=EXPERTS, **options):
    return testing.random_experts(count, size, size, seed=int(torch.randint(1000, ())), **options)


def prepared(experts):
    """What `prepare` gives on Hopper. Elsewhere it changes nothing."""
    packed = sys.modules[turnout.prepare.__module__].pack(experts)
    assert packed.down.format != experts.down.format
    return packed


def new_moe(router=ROUTER, **options):
    return nn.MoE(32, 32, EXPERTS, router, dtype=torch.bfloat16, **options)


def quantized_moe(format, **options):
    module = new_moe(**options)
    module.experts.quantize(format)
    return module


def loaded_moe(experts, **fields):
    weight = torch.randn(EXPERTS, experts.hidden_size)
    return nn.MoE.from_layer(turnout.LoadedLayer(experts=experts, router=ROUTER, router_weight=weight, **fields))


def moe_with_table_and_shared_gate():
    table = torch.rand(VOCABULARY, EXPERTS).topk(2).indices
    routed = experts(format="mxfp4", shared=experts(count=1, format="fp8_block"))
    return loaded_moe(routed, expert_table=table, shared_gate=torch.randn(32) / 4)


def placed_by_a_map():
    placement = turnout.Placement(map=torch.tensor([1, -1, 0]))
    return nn.ExpertsModule(experts(count=2, format="fp8_block", block=(16, 16), placement=placement))


def language_model(model_type, format=None, **sizes):
    register()
    sizes |= {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_experts_per_tok": 2}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="turnout"
    )
    if format is not None:
        quantize_experts(model, format)
    return model.eval()


_LOCAL = {"num_local_experts": EXPERTS}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 32}
PLAIN = {
    "moe-dense-shared": partial(
        new_moe, turnout.Router(2, score="sigmoid"), bias=True, choice_bias=True, shared_size=16
    ),
    "moe-fp8": partial(quantized_moe, "fp8_block", bias=True),
    "moe-mxfp4-table-shared-gate": moe_with_table_and_shared_gate,
    "experts-fp8-map": placed_by_a_map,
    "experts-mxfp4-prepared": lambda: nn.ExpertsModule(prepared(experts(64, format="mxfp4"))),
    "experts-dense-interleaved": lambda: nn.ExpertsModule(experts(16, **GPT_OSS)),
    "qwen3-fp8": partial(language_model, "qwen3_moe", "fp8_block", **_QWEN),
}
ADAPTED = {
    "moe-dense-ungated-lora": partial(new_moe, gated=False, activation="relu2", shared_size=16),
    "moe-fp8-pair-lora": lambda: loaded_moe(experts(format="fp8_block", layout="pair")),
    "moe-mxfp4-interleaved-prepared-lora": lambda: loaded_moe(prepared(experts(64, format="mxfp4", **GPT_OSS))),
    "mixtral-dense-lora": partial(language_model, "mixtral", **_LOCAL),
    "gpt-oss-dense-lora": partial(language_model, "gpt_oss", **_LOCAL),
    "gpt-oss-mxfp4-lora": partial(language_model, "gpt_oss", "mxfp4", **_LOCAL),
    "granite-mxfp4-lora": partial(language_model, "granitemoe", "mxfp4", **_LOCAL),
}


def build(name, seed, *, lora=True):
    torch.manual_seed(seed)
    model = (PLAIN | ADAPTED)[name]()
    if lora and name in ADAPTED:
        nn.add_lora(model, 2, alpha=3)
    return model


@torch.no_grad()
def output_of(model, inputs):
    """In fp32, so that another order of the sums moves only the last bits."""
    model.float()
    if isinstance(model, transformers.PreTrainedModel):
        return model(inputs["token_ids"][None]).logits[0]
    if isinstance(model, nn.ExpertsModule):
        x = inputs["x"][:, : model.as_experts().hidden_size]
        return model(x, inputs["expert_ids"], inputs["weights"])
    x = inputs["x"][:, : model.gate.weight.shape[1]]
    return model(x, token_ids=None if model.gate.tid2eid is None else inputs["token_ids"])
