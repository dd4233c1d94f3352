"""What one of SGLang's layers computes, in Turnout's terms, or why it has to stay with SGLang."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend, is_moe_runner_backend_explicit
from sglang.srt.runtime_context import get_lora, get_parallel
from sglang.srt.utils import is_cuda

from ...activations import Activation
from ..serving import storage
from ..serving.plugin import NotCovered
from ..serving.recipe import Recipe, check_sizes


def _fp8(method: Any) -> storage.Storage:
    if method.is_fp4_expert or method.use_mxfp8 or not method.quant_config.is_checkpoint_fp8_serialized:
        raise NotCovered("its FP8 method holds FP4 or MXFP8 weights, or quantises them as it loads")
    return storage.fp8("weight_scale_inv", method.weight_block_size)


def _compressed_int4(scheme: Any) -> storage.Storage:
    if scheme.actorder not in (None, "static") or not scheme.sym:
        raise NotCovered("its compressed-tensors weights have act-order or zero points")
    return storage.compressed_int4(scheme.num_bits, scheme.group_size, is_transposed=True)


def _gptq(scheme: Any) -> storage.Storage:
    if scheme.quant_config.desc_act:
        raise NotCovered("its GPTQ weights have act-order")
    return storage.gptq(scheme.quant_config.weight_bits, scheme.quant_config.group_size)


# By the exact class of the layer's scheme or else its method, as a subclass may store its weights in another way.
_STORAGES: dict[str, Callable[[Any], storage.Storage]] = {
    "UnquantizedFusedMoEMethod": lambda _: storage.UNQUANTIZED,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoE": lambda it: storage.fp8(
        "weight_scale", it.weight_block_size, is_per_channel=it.weight_quant.strategy == "channel"
    ),
    "CompressedTensorsWNA16MoE": _compressed_int4,
    "GPTQMarlinMoEScheme": _gptq,
    "AWQMoEScheme": lambda it: storage.awq(it.quant_config.weight_bits, it.quant_config.group_size),
    "Mxfp4MoEMethod": lambda _: storage.MXFP4,
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: storage.COMPRESSED_MXFP4,
    "ModelOptNvFp4FusedMoEMethod": lambda _: storage.MODELOPT_NVFP4,
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: storage.COMPRESSED_NVFP4,
}
_MAY_INTERLEAVE = "UnquantizedFusedMoEMethod", "Fp8MoEMethod", "Mxfp4MoEMethod"
# With the others, the loader reorders rows, or models route, round and add up in ways that need that kernel.
_PLAIN_RUNNERS = "auto", "triton", "marlin", "deep_gemm"


def recipe_for(layer: FusedMoE) -> Recipe:
    config, holder = layer.moe_runner_config, layer.scheme or layer.quant_method
    _check_device()
    _check_deployment(layer)
    if (kind := type(holder).__name__) not in _STORAGES:
        raise NotCovered(f"its weights are those of {kind}")
    gate_up = down = _STORAGES[kind](holder)
    if finer := getattr(holder, "w2_weight_block_size", None):  # where a rank's share cuts the checkpoint's blocks
        down = down._replace(block=tuple(finer))
    sizes = layer.num_local_experts, layer.hidden_size, layer.intermediate_size_per_partition
    check_sizes(down, *sizes, layer.params_dtype)
    activation, layout = _activation(config)
    if layout == "interleaved" and kind not in _MAY_INTERLEAVE:
        raise NotCovered(f"the order of gate and up is not known for gpt-oss's activation in {kind}")
    return Recipe(gate_up, down, activation, layout, "input" if config.apply_router_weight_on_input else "output")


def _check_device() -> None:
    if not (is_cuda() and torch.cuda.get_device_capability() >= (8, 0)):
        raise NotCovered("Turnout needs an NVIDIA GPU of SM80 or later")


def _check_deployment(layer: FusedMoE) -> None:
    asked = get_moe_runner_backend()
    if not get_moe_a2a_backend().is_none():
        raise NotCovered(f"its tokens are exchanged by {get_moe_a2a_backend().value}")
    if (
        type(layer) is not FusedMoE
        or type(layer.quant_method).__name__ == "KTEPWrapperMethod"
        or layer.weight_load_method
    ):
        raise NotCovered(f"it is a {type(layer).__name__} that runs through {type(layer.quant_method).__name__}")
    if not asked.is_auto() and is_moe_runner_backend_explicit(asked):
        raise NotCovered(f"--moe-runner-backend asks for {asked.value}")
    for runner in filter(None, (asked, layer.runner_backend)):
        if runner.value not in _PLAIN_RUNNERS:
            raise NotCovered(f"SGLang has laid it out for {runner.value}")
    if get_lora().enable_lora or get_lora().lora_paths:
        raise NotCovered("LoRA is enabled")
    if get_parallel().dwdp_size > 1:
        raise NotCovered("its weights are fetched from other ranks")
    if layer.moe_runner_config.no_combine:
        raise NotCovered("its model adds up the experts' results itself")


def _activation(config: Any) -> tuple[Activation, str]:
    """As SGLang's Triton kernels read these options."""
    name, alpha, limit, before = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit
    if config.gemm1_beta in (None, 1 if alpha else 0):
        if (alpha, limit, before) == (None, None, None) and name in ("silu", "gelu", "gelu_tanh", "relu2"):
            return Activation(name), "gate_up" if config.is_gated else "up"
        if name == "silu" and config.is_gated and alpha and limit:
            layout = "interleaved" if config.gate_up_interleaved else "gate_up"
            return Activation("gpt_oss", limit=limit, alpha=alpha), layout
        if name == "silu" and config.is_gated and alpha is None and (limit is None) != (before is None):
            return Activation(limit=limit or before, clamp="after" if limit else "before"), "gate_up"
    raise NotCovered(
        f"its activation is {name}, with limit {limit or before}, alpha {alpha} and beta {config.gemm1_beta}"
    )
