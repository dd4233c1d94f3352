"""What each architecture's config.json says about its MoE block."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..activations import Activation
from ..routing import Router
from .reading import Fields, json_fields, of_kind

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


class Architecture(NamedTuple):
    router: Router
    activation: Activation
    choice_bias: bool = False
    router_bias: bool = False
    shared: bool = False
    shared_gate: bool = False
    interleaved: bool = False  # and, unless quantised, input-major
    fp8_block: tuple[int, int] | None = None


def read_architecture(path: Path) -> Architecture:
    with json_fields(path) as config:
        architecture = ARCHITECTURES[config.choose("model_type", ARCHITECTURES)](config)
        return architecture._replace(fp8_block=_fp8_block(config))


def _fp8_block(config: Fields) -> tuple[int, int] | None:
    if config.find("quantization_config") is None:
        return None
    if config.choose("quantization_config.quant_method", ("fp8", "mxfp4")) != "fp8":
        return None
    key = "quantization_config.weight_block_size"
    block = [of_kind(key, size, int) for size in config.get(key, list)]
    if len(block) != 2 or min(block) < 1:
        raise ValueError(f"{key}: expected two positive ints, got {block}")
    return block[0], block[1]


def _activation(config: Fields, limit: float | None = None) -> Activation:
    return Activation(_ACTIVATIONS[config.choose("hidden_act", _ACTIVATIONS)], limit=limit)


def _router(config: Fields, **options: Any) -> Router:
    return Router(config.get("num_experts_per_tok", int), **options)


def _deepseek_router(config: Fields, *, grouped: bool, **options: Any) -> Router:
    if grouped:
        options |= {"num_groups": config.get("n_group", int), "top_groups": config.get("topk_group", int)}
    return _router(config, scale=config.get("routed_scaling_factor", float), **options)


def _mixtral(config: Fields) -> Architecture:
    return Architecture(_router(config), _activation(config))


def _qwen3(config: Fields) -> Architecture:
    return Architecture(_router(config, renormalize=config.get("norm_topk_prob", bool)), _activation(config))


def _qwen2(config: Fields) -> Architecture:
    return _qwen3(config)._replace(shared=True, shared_gate=True)


def _gpt_oss(config: Fields) -> Architecture:
    activation = Activation("gpt_oss", limit=config.get("swiglu_limit", float, 7.0))
    return Architecture(_router(config), activation, router_bias=True, interleaved=True)


def _deepseek_v2(config: Fields) -> Architecture:
    config.choose("scoring_func", ("softmax",), "softmax")
    if config.get("norm_topk_prob", bool, False):
        raise ValueError("norm_topk_prob: true is not supported, as implementations of DeepSeek-V2 disagree on it")
    grouped = config.choose("topk_method", ("greedy", "group_limited_greedy")) != "greedy"
    router = _deepseek_router(config, grouped=grouped, renormalize=False, group_score="max")
    return Architecture(router, _activation(config), shared=config.get("n_shared_experts", int, 0) > 0)


def _deepseek_v3(config: Fields) -> Architecture:
    config.choose("scoring_func", ("sigmoid",), "sigmoid")
    config.choose("topk_method", ("noaux_tc",), "noaux_tc")
    router = _deepseek_router(config, grouped=True, score="sigmoid", renormalize=config.get("norm_topk_prob", bool))
    shared = config.get("n_shared_experts", int, 0) > 0
    return Architecture(router, _activation(config), choice_bias=True, shared=shared)


def _deepseek_v4(config: Fields) -> Architecture:
    router = _deepseek_router(config, grouped=False, score=_SCORES[config.choose("scoring_func", _SCORES)])
    activation = _activation(config, limit=config.get("swiglu_limit", float))
    return Architecture(router, activation, choice_bias=True, shared=True)


ARCHITECTURES: dict[str, Callable[[Fields], Architecture]] = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v32": _deepseek_v3,
    "deepseek_v4": _deepseek_v4,
    "glm4_moe": _deepseek_v3,
    "glm4_moe_lite": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "granitemoe": _mixtral,
    "mixtral": _mixtral,
    "olmoe": _qwen3,
    "qwen2_moe": _qwen2,
    "qwen3_moe": _qwen3,
    "qwen3_next": _qwen2,
}
