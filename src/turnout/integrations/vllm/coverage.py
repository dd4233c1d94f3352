"""What one of vLLM's layers computes, in Turnout's terms, or why it has to stay with vLLM."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.platforms import current_platform

from ...activations import Activation
from ..serving import storage
from ..serving.plugin import NotCovered
from ..serving.recipe import Recipe, check_sizes

Storages = Mapping[str, Callable[[Any], storage.Storage]]

# By the exact class of vLLM's method, as a subclass may store its weights in another way.
STORAGES: Storages = {
    "UnquantizedFusedMoEMethod": lambda _: storage.UNQUANTIZED,
    # A rank's share that cuts the checkpoint's blocks has finer ones.
    "Fp8MoEMethod": lambda it: storage.fp8("weight_scale_inv", getattr(it, "moe_block_shape", it.weight_block_size)),
    "GptOssMxfp4MoEMethod": lambda _: storage.MXFP4,
    "Mxfp4MoEMethod": lambda _: storage.MXFP4,
    "MarlinMxfp4MoEMethod": lambda _: storage.MXFP4,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda it: storage.fp8(
        "weight_scale", it.weight_block_size, is_per_channel=it.weight_quant.strategy == "channel"
    ),
    "CompressedTensorsWNA16MoEMethod": lambda it: storage.compressed_int4(
        it.num_bits, it.group_size, symmetric=it.symmetric
    ),
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: storage.COMPRESSED_MXFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: storage.COMPRESSED_NVFP4,
    "ModelOptNvFp4FusedMoE": lambda _: storage.MODELOPT_NVFP4,
    "AutoGPTQMoEMethod": lambda it: storage.gptq(it.quant_config.weight_bits, it.quant_config.group_size),
    "AutoAWQMoEMethod": lambda it: storage.awq(it.quant_config.weight_bits, it.quant_config.group_size),
}
_GPT_OSS = "GptOssMxfp4MoEMethod"
_MAY_INTERLEAVE = "UnquantizedFusedMoEMethod", "Fp8MoEMethod", _GPT_OSS
_FIXED_ACTIVATIONS = {
    "gelu_tanh": (Activation("gelu_tanh"), "gate_up"),
    "swigluoai": (Activation("gpt_oss"), "interleaved"),
    "swiglustep": (Activation("silu", limit=7.0, clamp="after"), "gate_up"),
    "silu_no_mul": (Activation("silu"), "up"),
    "gelu_tanh_no_mul": (Activation("gelu_tanh"), "up"),
    "relu2_no_mul": (Activation("relu2"), "up"),
}


def recipe_for(
    layer: RoutedExperts, stock: FusedMoEMethodBase, storages: Storages, exchanges: Collection[str]
) -> Recipe:
    """`storages` and `exchanges` are those that the plugin has for this release."""
    moe, kind = layer.moe_config, type(stock).__name__
    _check_device()
    _check_deployment(moe, exchanges)
    if kind not in storages:
        raise NotCovered(f"its weights are those of {kind}")
    stored = storages[kind](stock)
    check_sizes(stored, moe.num_experts, moe.hidden_dim, moe.intermediate_size_per_partition, moe.in_dtype)
    activation, layout = _activation(layer)
    if kind not in _MAY_INTERLEAVE if layout == "interleaved" else kind == _GPT_OSS:
        raise NotCovered(f"the order of gate and up is not known for {layer.activation.value} in {kind}")
    return Recipe(stored, stored, activation, layout, "input" if layer.apply_router_weight_on_input else "output")


def _check_device() -> None:
    if not (current_platform.is_cuda() and current_platform.has_device_capability(80)):
        raise NotCovered("Turnout needs an NVIDIA GPU of SM80 or later")


def _check_deployment(moe: FusedMoEConfig, exchanges: Collection[str]) -> None:
    exchange = moe.moe_parallel_config.all2all_backend
    if moe.moe_backend != "auto":
        raise NotCovered(f"--moe-backend asks for {moe.moe_backend}")
    if moe.is_lora_enabled:
        raise NotCovered("LoRA is enabled")
    if exchange not in exchanges and (moe.dp_size > 1 or moe.is_sequence_parallel or exchange == "passthrough"):
        raise NotCovered(f"its tokens are exchanged by {exchange}")
    if moe.pcp_size > 1:
        raise NotCovered("prefill context parallelism is enabled")
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        raise NotCovered("elastic expert parallelism is enabled")


def _activation(layer: RoutedExperts) -> tuple[Activation, str]:
    name, limit, alpha, beta = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name == "silu" and alpha in (None, 1) and not beta and (limit is None or limit > 0):
        return Activation("silu", limit=limit), "gate_up"
    if name == "swigluoai_uninterleave" and limit and alpha and beta == 1:
        return Activation("gpt_oss", limit=limit, alpha=alpha), "gate_up"
    if name in _FIXED_ACTIVATIONS and (limit, alpha, beta) == (None, None, None):
        return _FIXED_ACTIVATIONS[name]
    raise NotCovered(f"its activation is {name}, with limit {limit}, alpha {alpha} and beta {beta}")
