"""The checks of `test_sglang.py`, which run in processes of their own."""

from unittest import mock

import torch.distributed as dist
from safetensors.torch import load_file
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_loader.loader import DefaultModelLoader

from support import engine_checks, sglang_layers
from support.engine_checks import SIZES, as_on, assert_matches_oracle, assert_stays, batch
from support.engine_kinds import DEVICE, KINDS, random_experts
from support.engine_models import save_model
from support.sglang_layers import Layer, quantization
from turnout import Activation, Router, reference, route, testing


def loads_and_reloads(kind, gpu):
    engine_checks.loads_and_reloads(sglang_layers, kind, gpu, (6, 224, 160) if kind == "gpt_oss" else SIZES)


def an_update_may_leave_tensors_out(kind, gpu):
    first, second = (random_experts(kind, SIZES, seed=seed) for seed in (0, 1))
    with as_on(gpu):
        layer = Layer(kind, first).load(first)
        layer.restore()
        if kind != "gpt_oss":  # whose tensors hold all the experts
            layer.copy_in(second, only="2.")
            for old, new in zip(first.tensors(), second.tensors(), strict=True):
                old[2] = new[2]
        layer.process()
    assert_matches_oracle(layer, first)


def a_model_loads_and_reloads(folder, kind):
    """As SGLang's model runner does it, from the entry point on."""
    first, second = (save_model(folder / str(seed), kind, seed) for seed in (0, 1))
    sglang_layers.start_for(kind)
    module = "gpt_oss" if kind == "gpt_oss" else "qwen3_moe"
    no_rotary_kernel = mock.patch(f"sglang.srt.models.{module}.get_rope")  # attention is never called
    with as_on("hopper"), sglang_layers.choosing(), no_rotary_kernel:
        loader, config = DefaultModelLoader(LoadConfig()), ModelConfig(str(folder / "0"))
        model = loader.load_model(model_config=config, device_config=DeviceConfig(DEVICE.type))
        assert_layers_match(model, first)
        before = engine_checks.addresses(model)
        loader.restore_weights_before_loading(model, DEVICE)
        loader.load_weights_and_postprocess(model, load_file(folder / "1" / "model.safetensors").items(), DEVICE)
    assert engine_checks.addresses(model) == before
    assert_layers_match(model, second)


def assert_layers_match(model, layers):
    for block, experts in zip(model.model.layers, layers, strict=True):
        x, logits = batch(experts)
        routing = route(logits, Router(2))
        assert engine_checks.is_ours(block.mlp.experts)
        y = block.mlp.experts(x, StandardTopKOutput(routing.weights, routing.expert_ids, logits))
        testing.assert_rows_close(y, reference.apply_experts(x, routing, experts))


def follows_the_layers_options():
    minimax = {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 2.0, "gate_up_interleaved": False}
    for theirs, ours in (
        ({"swiglu_limit": 1.5}, {"activation": Activation(limit=1.5)}),
        ({"gemm1_clamp_limit": 1.5}, {"activation": Activation(limit=1.5, clamp="after")}),
        ({"activation": "gelu"}, {"activation": "gelu"}),
        ({"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
        (minimax, {"activation": Activation("gpt_oss", limit=2, alpha=1.3)}),
        ({"activation": "relu2", "is_gated": False}, {"activation": "relu2", "layout": "up"}),
        ({"apply_router_weight_on_input": True}, {"weight_on": "input"}),
    ):
        for kind in ("bf16", "nvfp4"):
            experts = random_experts(kind, SIZES, **ours)
            assert_matches_oracle(Layer(kind, experts, **theirs).load(experts), experts)


def the_routed_scale_counts_once():
    for kind in ("bf16", "gpt_oss"):  # for the second, SGLang would have had the router apply it
        experts = random_experts(kind, SIZES)
        layer, (x, logits) = Layer(kind, experts, routed_scaling_factor=2.5).load(experts), batch(experts)
        assert not layer.routed.should_fuse_routed_scaling_factor_in_topk
        testing.assert_rows_close(layer(x, logits), 2.5 * reference.moe(x, logits, layer.router, experts))


def ranks_add_up(kind, expert_parallel):
    first, experts = (random_experts(kind, SIZES, seed=seed) for seed in (0, 1))
    with as_on("hopper"):
        layer = Layer(kind, first, server={"ep_size": 2 if expert_parallel else 1}).load(first)
        layer.reload(experts)
    held = layer.routed.num_local_experts, layer.routed.intermediate_size_per_partition
    assert dist.get_world_size() == 2 and held == ((3, 256) if expert_parallel else (6, 128))
    assert_matches_oracle(layer, experts)


def shares_may_cut_fp8_blocks():
    experts = random_experts("fp8", (6, 256, 384))
    layer = Layer("fp8", experts).load(experts)
    assert layer.routed.quant_method.turnout_parameters.experts().down.block[1] == 64
    assert_matches_oracle(layer, experts)


def uncovered_layers_stay():
    experts = random_experts("bf16", SIZES)
    per_tensor, fp4 = (quantization(KINDS["fp8"].config | each) for each in ({"weight_block_size": None}, {}))
    fp4.is_fp4_experts = True
    for kind, options, reason in (
        ("bf16", {"activation": "situ"}, "its activation is situ,"),
        ("bf16", {"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 3.0}, "is relu2, with limit 3.0"),
        ("bf16", {"no_combine": True}, "its model adds up the experts' results itself"),
        ("bf16", {"server": {"moe_runner_backend": "triton"}}, "--moe-runner-backend asks for triton"),
        ("bf16", {"server": {"enable_lora": True}}, "LoRA is enabled"),
        ("fp8", {"quant_config": per_tensor}, "its FP8 weights have one scale per tensor"),
        ("fp8", {"quant_config": fp4}, "holds FP4"),
        ("gptq", {"quant_config": quantization(KINDS["gptq"].config | {"desc_act": True})}, "have act-order"),
        ("int4_zero_points", {}, "have act-order or zero points"),
    ):
        assert_stays(sglang_layers, kind, experts, reason, **options)


def follows_a_reload_in_a_graph(kind):
    engine_checks.follows_a_reload_in_a_graph(sglang_layers, kind)
