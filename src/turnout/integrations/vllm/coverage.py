"""What one of vLLM's layers computes, in Turnout's terms, or why it has to stay with vLLM."""

from typing import NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.platforms import current_platform

from ...activations import Activation
from ...routing import MAX_EXPERTS

_FORMATS = {  # with the name of the scales
    UnquantizedFusedMoEMethod: ("dense", None),
    Fp8MoEMethod: ("fp8_block", "weight_scale_inv"),
    GptOssMxfp4MoEMethod: ("mxfp4", "weight_scale"),
    Mxfp4MoEMethod: ("mxfp4", "weight_scale"),
}
_FIXED_ACTIVATIONS = {
    "gelu_tanh": (Activation("gelu_tanh"), "gate_up"),
    "swigluoai": (Activation("gpt_oss"), "interleaved"),
    "swiglustep": (Activation("silu", limit=7.0, clamp="after"), "gate_up"),
    "silu_no_mul": (Activation("silu"), "up"),
    "gelu_tanh_no_mul": (Activation("gelu_tanh"), "up"),
    "relu2_no_mul": (Activation("relu2"), "up"),
}


class NotCovered(Exception):
    """Its message is the reason."""


class Recipe(NamedTuple):
    format: str
    scale_name: str | None
    block: tuple[int, int] | None
    activation: Activation
    layout: str


def recipe_for(layer: RoutedExperts, stock: FusedMoEMethodBase) -> Recipe:
    _check_device()
    _check_deployment(layer.moe_config)
    kind = type(stock)  # a subclass may store its weights in another way
    if kind not in _FORMATS:
        raise NotCovered(f"its weights are those of {kind.__name__}")
    if kind is Fp8MoEMethod and not stock.block_quant:
        raise NotCovered("its FP8 weights have one scale per tensor")
    activation, layout = _activation(layer)
    if kind is (Mxfp4MoEMethod if layout == "interleaved" else GptOssMxfp4MoEMethod):
        raise NotCovered(f"the order of gate and up is not known for {layer.activation.value} in {stock.method_name}")
    return Recipe(*_FORMATS[kind], tuple(stock.weight_block_size) if kind is Fp8MoEMethod else None, activation, layout)


def _check_device() -> None:
    if not (current_platform.is_cuda() and current_platform.has_device_capability(80)):
        raise NotCovered("Turnout needs an NVIDIA GPU of SM80 or later")


def _check_deployment(moe: FusedMoEConfig) -> None:
    exchange = moe.moe_parallel_config.all2all_backend
    if moe.moe_backend != "auto":
        raise NotCovered(f"--moe-backend asks for {moe.moe_backend}")
    if moe.is_lora_enabled:
        raise NotCovered("LoRA is enabled")
    if (moe.dp_size > 1 or moe.is_sequence_parallel) and exchange != "allgather_reducescatter":
        raise NotCovered(f"its tokens are exchanged by {exchange}")
    if moe.pcp_size > 1:
        raise NotCovered("prefill context parallelism is enabled")
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        raise NotCovered("elastic expert parallelism is enabled")
    if moe.num_experts > MAX_EXPERTS:
        raise NotCovered(f"it has {moe.num_experts} experts, and Turnout takes {MAX_EXPERTS}")
    if moe.in_dtype not in (torch.bfloat16, torch.float16):
        raise NotCovered(f"its activations are {moe.in_dtype}")


def _activation(layer: RoutedExperts) -> tuple[Activation, str]:
    name, limit, alpha, beta = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name == "silu" and alpha in (None, 1) and not beta and (limit is None or limit > 0):
        return Activation("silu", limit=limit), "gate_up"
    if name == "swigluoai_uninterleave" and limit and alpha and beta == 1:
        return Activation("gpt_oss", limit=limit, alpha=alpha), "gate_up"
    if name in _FIXED_ACTIVATIONS and (limit, alpha, beta) == (None, None, None):
        return _FIXED_ACTIVATIONS[name]
    raise NotCovered(f"its activation is {name}, with limit {limit}, alpha {alpha} and beta {beta}")
