"""The checks of `test_vllm.py`, which run in processes of their own because importing vLLM patches PyTorch."""

import logging
import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import turnout
from support.vllm_layers import DEVICE, HAS_GPU, Layer, fp8, random_experts, unquantized_fused_moe_method
from turnout import Activation, Routing, reference, testing
from turnout.convert.prepare import pack
from turnout.integrations.vllm import method, mxfp4

SIZES = 6, 256, 256


def batch(experts, tokens=9, seed=0):
    x = testing.random_rows(tokens, experts.hidden_size, device=DEVICE, seed=seed)
    return 3 * x, testing.random_rows(tokens, experts.num_experts, dtype=torch.float32, device=DEVICE, seed=seed + 1)


def assert_matches_oracle(layer, experts):
    assert isinstance(layer.routed.quant_method, method.TurnoutMethod)
    x, logits = batch(experts)
    limit = testing.error_limit(experts, precision="fast" if HAS_GPU else "high")
    testing.assert_rows_close(layer(x, logits), reference.moe(x, logits, layer.router, experts), limit=limit)


def packing():
    """Repacks MXFP4 on a CPU too."""
    return nullcontext() if HAS_GPU else mock.patch.object(mxfp4, "prepare", pack)


@contextmanager
def logged():
    handler = mock.Mock(level=logging.INFO)
    method.logger.addHandler(handler)
    lines = []
    handler.handle.side_effect = lambda record: lines.append(record.getMessage())
    yield lines
    method.logger.removeHandler(handler)


def loads_and_reloads(kind):
    sizes = SIZES if kind in ("bf16", "fp8") else (6, 224, 160)  # padded to 256 and 192
    first, second = (random_experts(kind, sizes, seed=seed) for seed in (0, 1))
    with logged() as lines, packing():
        layer = Layer(kind, first).load(first)
        assert lines == [f"model.layers.3.mlp.experts runs on Turnout, with {first.down.format} weights"]
        assert_matches_oracle(layer, first)
        addresses = [parameter.data_ptr() for parameter in layer.routed.parameters()]
        layer.reload(second)
        layer.routed.quant_method.process_weights_after_loading(layer.routed)
    assert [parameter.data_ptr() for parameter in layer.routed.parameters()] == addresses
    assert_matches_oracle(layer, second)

    if layer.routed.w2_weight.dtype == torch.int32:
        with pytest.raises(RuntimeError, match="Turnout has repacked this layer's MXFP4 weights"):
            layer.copy_in(first)
        assert_matches_oracle(layer, second)
    else:
        layer.copy_in(first)
        assert_matches_oracle(layer, first)


def experts_can_be_rebalanced():
    experts = random_experts("gpt_oss", SIZES)
    with packing():
        layer = Layer("gpt_oss", experts).load(experts)
    x, logits = batch(experts)
    before = layer(x, logits)
    for tensor in layer.routed.get_expert_weights():
        tensor.copy_(tensor.flip(0))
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
        experts = random_experts("bf16", SIZES, **ours)
        assert_matches_oracle(Layer("bf16", experts, **theirs).load(experts), experts)


def shared_expert_and_scale_count_once():
    experts = random_experts("bf16", SIZES)
    x, logits = batch(experts)
    options = {"routed_scaling_factor": 2.5, "apply_routed_scale_to_output": True, "shared_experts": torch.nn.Tanh()}
    layer = Layer("bf16", experts, **options).load(experts)
    testing.assert_rows_close(layer(x, logits), 2.5 * reference.moe(x, logits, layer.router, experts) + x.tanh())


def padding_adds_nothing():
    experts = random_experts("bf16", SIZES)
    layer, (x, logits) = Layer("bf16", experts).load(experts), batch(experts)
    routing = turnout.route(logits, layer.router)
    routing.expert_ids[0, 1], routing.expert_ids[7:], x[7:] = -1, -1, torch.nan
    y = layer.routed.forward_modular(x, routing.weights, routing.expert_ids)
    testing.assert_rows_close(y, reference.apply_experts(x, routing, experts))

    padding = torch.arange(len(x), device=DEVICE) >= 7
    routing = turnout.route(logits, layer.router)
    expected = reference.apply_experts(
        x, Routing(routing.expert_ids.where(~padding[:, None], -1), routing.weights), experts
    )
    with mock.patch.dict(os.environ, VLLM_MOE_SKIP_PADDING="1"):
        testing.assert_rows_close(layer(x, logits, is_padding=padding), expected)


def ranks_add_up(kind, expert_parallel):
    sizes = (6, 256, 160) if kind == "gpt_oss" and not expert_parallel else SIZES  # 96 and 64 channels, both padded
    first, experts = (random_experts(kind, sizes, seed=seed) for seed in (0, 1))
    with packing():
        layer = Layer(kind, first, parallel={"enable_expert_parallel": expert_parallel}).load(first)
        layer.reload(experts)
    held = layer.routed.local_num_experts, layer.routed.intermediate_size_per_partition
    assert dist.get_world_size() == 2 and held == ((3, 256) if expert_parallel else (6, 128))
    assert_matches_oracle(layer, experts)


def data_parallel_ranks_keep_their_own_tokens():
    experts, counts = random_experts("bf16", SIZES), [5, 2]
    x, logits = batch(experts, counts[dist.get_rank()], seed=2 * dist.get_rank())
    parallel = {"data_parallel_size": 2, "enable_expert_parallel": True}
    layer = Layer("bf16", experts, parallel=parallel).load(experts)
    assert isinstance(layer.routed.quant_method, method.TurnoutMethod) and layer.routed.local_num_experts == 3
    y = layer(x, logits, num_tokens_across_dp=torch.tensor(counts))
    testing.assert_rows_close(y, reference.moe(x, logits, layer.router, experts))
    with logged() as lines:
        Layer("bf16", experts, parallel=parallel | {"all2all_backend": "flashinfer_nvlink_two_sided"})
    assert lines[0].endswith("stays with vLLM: its tokens are exchanged by flashinfer_nvlink_two_sided")


def uncovered_layers_stay():
    experts = random_experts("bf16", SIZES)
    subclass = type("Subclass", (unquantized_fused_moe_method.UnquantizedFusedMoEMethod,), {})
    other = mock.Mock(get_quant_method=lambda layer, prefix: subclass(layer.moe_config))
    for kind, options, reason in (
        ("bf16", {"activation": "gelu"}, "its activation is gelu,"),
        ("bf16", {"activation": "gelu_tanh", "swiglu_limit": 3.0}, "its activation is gelu_tanh, with limit 3.0"),
        ("fp8", {"quant_config": fp8.Fp8Config(True)}, "its FP8 weights have one scale per tensor"),
        ("bf16", {"quant_config": other}, "its weights are those of Subclass"),
        ("bf16", {"configure": lambda c: setattr(c.kernel_config, "moe_backend", "triton")}, "asks for triton"),
        ("bf16", {"configure": lambda c: setattr(c, "lora_config", mock.Mock())}, "LoRA is enabled"),
    ):
        with logged() as lines:
            layer = Layer(kind, experts, **options)
        assert not isinstance(layer.routed.quant_method, method.TurnoutMethod)
        assert len(lines) == 1 and lines[0].startswith("model.layers.3.mlp.experts stays with vLLM: ")
        assert reason in lines[0] and not layer.config.additional_config


def compiled_graphs_are_kept_apart():
    experts = random_experts("bf16", SIZES)
    assert len({Layer("bf16", experts, plugin=plugin).config.compute_hash() for plugin in (False, True, True)}) == 2


def matches_stock_in_a_graph(kind):
    first, second = (random_experts(kind, (8, 256, 256), seed=seed) for seed in (0, 1))
    ours, stock = Layer(kind, first).load(first), Layer(kind, second, plugin=False).load(second)
    x, logits = batch(first)
    ours(x, logits)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ours(x, logits)
        torch.cuda.synchronize()
    routing, ran = turnout.route(logits, ours.router), {event.key for event in profile.key_averages()}
    assert set(turnout.explain(x, routing, turnout.prepare(first)).kernels) <= ran, ran

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y = ours(x, logits)
    ours.reload(second)
    for old, new in zip((x, logits), batch(first, seed=7), strict=True):
        old.copy_(new)
    graph.replay()
    limit = testing.error_limit(second)
    testing.assert_rows_close(y, reference.moe(x, logits, ours.router, second), limit=limit)
    testing.assert_rows_close(y, stock(x, logits), limit=2 * limit)  # each may be off by the limit
