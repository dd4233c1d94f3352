"""The checks of `test_vllm.py`, which run in processes of their own."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import turnout
from support import engine_checks, vllm_layers
from support.engine_checks import SIZES, as_on, assert_matches_oracle, assert_stays, batch, is_ours
from support.engine_kinds import DEVICE, KINDS, random_experts
from support.engine_models import save_model
from support.vllm_layers import IS_OLDER, EngineArgs, Layer, fused_moe, get_model, quantization, set_current_vllm_config
from turnout import Activation, Routing, reference, testing
from turnout.integrations import vllm as plugin


def reloading(way):
    return mock.patch.dict(os.environ, VLLM_RELOAD_MODE=way)


def loads_and_reloads(kind, gpu, way):
    is_padded = kind in ("mxfp4", "gpt_oss", "compressed_mxfp4", "compressed_nvfp4", "nvfp4", "int4")
    with reloading(way):
        engine_checks.loads_and_reloads(vllm_layers, kind, gpu, (6, 224, 160) if is_padded else SIZES)


def takes_rows_as(format, kind):
    from support.vllm_exchanges import exchanging

    for top_k, weight_on in (2, "output"), (1, "input"):
        experts = random_experts(kind, SIZES, weight_on=weight_on)
        with exchanging(format, experts.num_experts), as_on("hopper"):
            options = {"top_k": top_k, "renormalize": False, "apply_router_weight_on_input": weight_on == "input"}
            layer = Layer(kind, experts, **options).load(experts)
        assert layer.routed.quant_method.moe_kernel.prepare_finalize.activation_format.name == format
        assert_matches_oracle(layer, experts)


def a_model_loads_and_reloads(folder, kind, way):
    """As the engine's worker does it."""
    first, second = (save_model(folder / str(seed), kind, seed) for seed in (0, 1))
    vllm_layers.start()
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64}
    with as_on("hopper"), reloading(way), vllm_layers.choosing():
        config = EngineArgs(model=str(folder / "0"), **options).create_engine_config()
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config)
            assert_layers_match(model, first)
            before = engine_checks.addresses(model)
            with vllm_layers.updating(model, config.model_config):
                model.load_weights(load_file(folder / "1" / "model.safetensors").items())
    assert engine_checks.addresses(model) == before
    assert_layers_match(model, second)


def assert_layers_match(model, layers):
    for block, experts in zip(model.model.layers, layers, strict=True):
        routed, (x, logits) = block.mlp.experts.routed_experts, batch(experts)
        routing = turnout.route(logits, turnout.Router(2))
        assert is_ours(routed)
        y = routed.forward_modular(x, routing.weights, routing.expert_ids)
        testing.assert_rows_close(y, reference.apply_experts(x, routing, experts))


def experts_can_be_rebalanced(kind):
    experts = random_experts(kind, SIZES)
    with as_on("hopper"):
        layer = Layer(kind, experts).load(experts)
    x, logits = batch(experts)
    before = layer(x, logits)
    for tensor in layer.routed.get_expert_weights():
        tensor.copy_(tensor.view(torch.uint8).flip(0).view(tensor.dtype))
    testing.assert_rows_close(layer(x, logits.flip(1)), before)


def follows_the_layers_options():
    minimax = {"activation": "swigluoai_uninterleave", "swiglu_limit": 2.0, "swiglu_alpha": 1.3, "swiglu_beta": 1.0}
    for theirs, ours in (
        ({"swiglu_limit": 1.5}, {"activation": Activation(limit=1.5)}),
        ({"activation": "gelu_tanh"}, {"activation": "gelu_tanh"}),
        ({"activation": "swiglustep"}, {"activation": Activation(limit=7, clamp="after")}),
        (minimax, {"activation": Activation("gpt_oss", limit=2, alpha=1.3)}),
        ({"activation": "relu2_no_mul"}, {"activation": "relu2", "layout": "up"}),
        ({"apply_router_weight_on_input": True}, {"weight_on": "input"}),
    ):
        for kind in ("bf16",) if IS_OLDER else ("bf16", "nvfp4"):
            experts = random_experts(kind, SIZES, **ours)
            assert_matches_oracle(Layer(kind, experts, **theirs).load(experts), experts)


def shared_expert_and_scale_count_once():
    experts = random_experts("bf16", SIZES)
    x, logits = batch(experts)
    if IS_OLDER:
        on_output = {"apply_routed_scale_to_output": True}
    else:
        on_output = {"routed_scale_mode": fused_moe.config.RoutedScaleMode.OUTPUT}
    layer = Layer("bf16", experts, routed_scaling_factor=2.5, shared_experts=torch.nn.Tanh(), **on_output).load(experts)
    testing.assert_rows_close(layer(x, logits), 2.5 * reference.moe(x, logits, layer.router, experts) + x.tanh())


def padding_adds_nothing():
    experts = random_experts("bf16", SIZES)
    layer, (x, logits) = Layer("bf16", experts).load(experts), batch(experts)
    routing = turnout.route(logits, layer.router)
    routing.expert_ids[0, 1], routing.expert_ids[7:], x[7:] = -1, -1, torch.nan
    y = layer.routed.forward_modular(x, routing.weights, routing.expert_ids)
    testing.assert_rows_close(y, reference.apply_experts(x, routing, experts))
    if IS_OLDER:  # later, the router marks padding
        padding = torch.arange(len(x), device=DEVICE) >= 7
        routing = turnout.route(logits, layer.router)
        routing = Routing(routing.expert_ids.where(~padding[:, None], -1), routing.weights)
        with mock.patch.dict(os.environ, VLLM_MOE_SKIP_PADDING="1"):
            testing.assert_rows_close(
                layer(x, logits, is_padding=padding), reference.apply_experts(x, routing, experts)
            )


def ranks_add_up(kind, expert_parallel, way):
    sizes = (6, 256, 160) if kind == "gpt_oss" and not expert_parallel else SIZES  # 96 and 64 channels, both padded
    first, experts = (random_experts(kind, sizes, seed=seed) for seed in (0, 1))
    with as_on("hopper"), reloading(way):
        layer = Layer(kind, first, parallel={"enable_expert_parallel": expert_parallel}).load(first)
        layer.reload(experts)
    held = layer.routed.local_num_experts, layer.routed.intermediate_size_per_partition
    assert dist.get_world_size() == 2 and held == ((3, 256) if expert_parallel else (6, 128))
    assert_matches_oracle(layer, experts)


def shares_may_cut_fp8_blocks_but_not_groups():
    experts = random_experts("fp8", (6, 256, 384))
    layer = Layer("fp8", experts).load(experts)
    assert layer.routed.quant_method.turnout_parameters.experts().down.block == (64, 64)
    assert_matches_oracle(layer, experts)
    # Padded to 128, each rank's 96 channels would pass vLLM's own check, and get the wrong groups' scales.
    experts = random_experts("int4_zero_points", (6, 256, 192))
    with engine_checks.logged(vllm_layers) as lines, pytest.raises(ValueError, match="divisible by group_size"):
        Layer("int4_zero_points", experts)
    assert lines[0].endswith("its sizes on this rank, 256 and 96, cut its groups of 128")


def data_parallel_ranks_keep_their_own_tokens():
    experts, counts = random_experts("bf16", SIZES), [5, 2]
    x, logits = batch(experts, counts[dist.get_rank()], seed=2 * dist.get_rank())
    for expert_parallel in (True, False):
        parallel = {"data_parallel_size": 2, "enable_expert_parallel": expert_parallel}
        layer = Layer("bf16", experts, parallel=parallel | {"all2all_backend": "allgather_reducescatter"}).load(experts)
        assert is_ours(layer.routed) and layer.routed.local_num_experts == (3 if expert_parallel else 6)
        y = layer(x, logits, num_tokens_across_dp=torch.tensor(counts))
        testing.assert_rows_close(y, reference.moe(x, logits, layer.router, experts))
    exchange = "flashinfer_nvlink_two_sided" if IS_OLDER else "moonep"
    parallel = {"data_parallel_size": 2, "enable_expert_parallel": True, "all2all_backend": exchange}
    assert_stays(vllm_layers, "bf16", experts, f"its tokens are exchanged by {exchange}", parallel=parallel)


def uncovered_layers_stay():
    experts = random_experts("bf16", SIZES)
    subclass = type("Subclass", (fused_moe.UnquantizedFusedMoEMethod,), {})
    other = mock.Mock(get_quant_method=lambda layer, _: subclass(layer.moe_config), online_quantization_config=None)
    per_tensor = quantization(KINDS["fp8"].config | {"weight_block_size": None})
    int8 = quantization(KINDS["gptq"].config | {"bits": 8})
    for kind, options, reason in (
        ("bf16", {"activation": "gelu"}, "its activation is gelu,"),
        ("bf16", {"activation": "gelu_tanh", "swiglu_limit": 3.0}, "its activation is gelu_tanh, with limit 3.0"),
        ("fp8", {"quant_config": per_tensor}, "its FP8 weights have one scale per tensor"),
        ("gptq", {"quant_config": int8}, "those of AutoGPTQMoEMethod" if IS_OLDER else "integers of 8 bits"),
        ("mxfp4", {"activation": "swigluoai"}, "the order of gate and up is not known"),
        ("bf16", {"quant_config": other}, "its weights are those of Subclass"),
        ("bf16", {"configure": lambda c: setattr(c.kernel_config, "moe_backend", "triton")}, "asks for triton"),
        ("bf16", {"configure": lambda c: setattr(c, "lora_config", mock.Mock())}, "LoRA is enabled"),
    ):
        assert not assert_stays(vllm_layers, kind, experts, reason, **options).config.additional_config


def gptq_uses_the_biases_that_are_loaded():
    experts = random_experts("gptq", SIZES, bias=True)
    layer = Layer("gptq", experts)
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up.bias, experts.down.bias, strict=True)):
        names = (f"{expert}.{projection}_proj.bias" for projection in ("gate", "up", "down"))
        list(layer.runner.load_weights(zip(names, (*gate_up.chunk(2), down), strict=True)))
    assert_matches_oracle(layer.load(experts), experts)


def an_untested_release_is_checked():
    experts, base = random_experts("bf16", SIZES), fused_moe.FusedMoEMethodBase
    vllm_layers.start()
    for lacks, outcome in (
        (None, "It has what the plugin needs"),
        ("maybe_roundup_sizes", "Every layer stays with vLLM"),
    ):
        with (
            pytest.MonkeyPatch.context() as patches,
            vllm_layers.choosing(plugin=False),
            engine_checks.logged(vllm_layers) as lines,
        ):
            patches.setattr("vllm.__version__", "0.99.0")
            with pytest.MonkeyPatch.context() as renamed:
                if lacks:
                    renamed.delattr(base, lacks)
                plugin._install.__wrapped__()
            assert len(lines) == 1 and f"0.26 and 0.35, and this is 0.99.0. {outcome}" in lines[0]
            assert (lacks or "") in lines[0] and is_ours(Layer("bf16", experts).routed) == (lacks is None)


def compiled_graphs_are_kept_apart():
    experts = random_experts("bf16", SIZES)
    configs = [Layer("bf16", experts, plugin=is_on).config for is_on in (False, True, True)]
    assert len({str(each.compute_hash() if IS_OLDER else each.compile_factors()) for each in configs}) == 2


def follows_a_reload_in_a_graph(kind, way):
    with reloading(way):
        engine_checks.follows_a_reload_in_a_graph(vllm_layers, kind)
