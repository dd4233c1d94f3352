"""What each architecture's config.json says about its MoE block."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from ..activations import Activation
from ..routing import Router
from .files import read_json

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


class Config:
    """Checked access to config.json. A field that has no `default` must be there."""

    def __init__(self, path: Path) -> None:
        self._fields = read_json(path)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """A dot in `key` steps into an object."""
        value = self.find(key)
        if value is None:
            value = default
        if value is None:
            raise ValueError(f"{key}: missing")
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ValueError(f"{key}: expected {kind.__name__}, got {value!r}")
        return value

    def choose(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, str, default)
        if value not in choices:
            raise ValueError(f"{key}: {value!r} is not supported; expected one of {', '.join(sorted(choices))}")
        return value

    def find(self, key: str) -> Any:
        value: Any = self._fields
        for step in key.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        return value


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
    config = Config(path)
    try:
        architecture = ARCHITECTURES[config.choose("model_type", ARCHITECTURES)](config)
        return architecture._replace(fp8_block=_fp8_block(config))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def _fp8_block(config: Config) -> tuple[int, int] | None:
    if config.find("quantization_config") is None:
        return None
    if config.choose("quantization_config.quant_method", ("fp8", "mxfp4")) != "fp8":
        return None
    block = config.get("quantization_config.weight_block_size", list)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise ValueError(f"quantization_config.weight_block_size: expected two positive ints, got {block}")
    return block[0], block[1]


def _activation(config: Config, limit: float | None = None) -> Activation:
    return Activation(_ACTIVATIONS[config.choose("hidden_act", _ACTIVATIONS)], limit=limit)


def _router(config: Config, **options: Any) -> Router:
    return Router(config.get("num_experts_per_tok", int), **options)


def _deepseek_router(config: Config, *, grouped: bool, **options: Any) -> Router:
    if grouped:
        options |= {"num_groups": config.get("n_group", int), "top_groups": config.get("topk_group", int)}
    return _router(config, scale=config.get("routed_scaling_factor", float), **options)


def _mixtral(config: Config) -> Architecture:
    return Architecture(_router(config), _activation(config))


def _qwen3(config: Config) -> Architecture:
    return Architecture(_router(config, renormalize=config.get("norm_topk_prob", bool)), _activation(config))


def _qwen2(config: Config) -> Architecture:
    return _qwen3(config)._replace(shared=True, shared_gate=True)


def _gpt_oss(config: Config) -> Architecture:
    activation = Activation("gpt_oss", limit=config.get("swiglu_limit", float, 7.0))
    return Architecture(_router(config), activation, router_bias=True, interleaved=True)


def _deepseek_v2(config: Config) -> Architecture:
    config.choose("scoring_func", ("softmax",), "softmax")
    if config.get("norm_topk_prob", bool, False):
        raise ValueError("norm_topk_prob: true is not supported, as implementations of DeepSeek-V2 disagree on it")
    grouped = config.choose("topk_method", ("greedy", "group_limited_greedy")) != "greedy"
    router = _deepseek_router(config, grouped=grouped, renormalize=False, group_score="max")
    return Architecture(router, _activation(config), shared=config.get("n_shared_experts", int, 0) > 0)


def _deepseek_v3(config: Config) -> Architecture:
    config.choose("scoring_func", ("sigmoid",), "sigmoid")
    config.choose("topk_method", ("noaux_tc",), "noaux_tc")
    router = _deepseek_router(config, grouped=True, score="sigmoid", renormalize=config.get("norm_topk_prob", bool))
    shared = config.get("n_shared_experts", int, 0) > 0
    return Architecture(router, _activation(config), choice_bias=True, shared=shared)


def _deepseek_v4(config: Config) -> Architecture:
    router = _deepseek_router(config, grouped=False, score=_SCORES[config.choose("scoring_func", _SCORES)])
    activation = _activation(config, limit=config.get("swiglu_limit", float))
    return Architecture(router, activation, choice_bias=True, shared=True)


ARCHITECTURES: dict[str, Callable[[Config], Architecture]] = {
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
