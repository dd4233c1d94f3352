"""What each architecture's config.json says about its MoE block. A field's default is that of transformers."""

from typing import Any, NamedTuple

import msgspec

from ..activations import Activation
from ..errors import bad_value
from ..routing import Router
from .schemas import check_supported

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    "relu": "relu",
    "relu2": "relu2",
}
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


class Architecture(NamedTuple):
    router: Router
    activation: Activation
    layout: str = "gate_up"
    weight_on: str = "output"
    input_major: bool = False  # stacked experts may be stored as [E, in, out]
    choice_bias: bool = False
    biases: bool = False  # of the router and of the routed experts
    shared: bool | None = False  # None if there may be a shared expert
    shared_gate: bool = False
    norm_eps: float | None = None  # Gemma 4's block normalises its input, and has a scale for each expert


class ModelConfig(msgspec.Struct, kw_only=True):
    num_experts_per_tok: int = 2
    hidden_act: str = "silu"
    expert_dtype: str | None = None

    def architecture(self) -> Architecture:
        return Architecture(Router(self.num_experts_per_tok), _activation("hidden_act", self.hidden_act))


def _activation(field: str, name: str, limit: float | None = None) -> Activation:
    check_supported(field, name, _ACTIVATIONS)
    return Activation(_ACTIVATIONS[name], limit=limit)


def _exists(size: int | None) -> bool | None:
    """Without a size the tensors must tell: transformers then has a shared expert, and other code has none."""
    return None if size is None else size > 0


class _Qwen3(ModelConfig):
    num_experts_per_tok: int = 8
    norm_topk_prob: bool | None = False

    def architecture(self) -> Architecture:
        router = Router(self.num_experts_per_tok, renormalize=bool(self.norm_topk_prob))
        return super().architecture()._replace(router=router)


class _Qwen2(_Qwen3):
    num_experts_per_tok: int = 4
    shared_expert_intermediate_size: int = 5632

    def architecture(self) -> Architecture:
        return super().architecture()._replace(shared=_exists(self.shared_expert_intermediate_size), shared_gate=True)


class _Qwen3Next(_Qwen2):
    num_experts_per_tok: int = 10
    norm_topk_prob: bool | None = True


class _Qwen35(ModelConfig):
    num_experts_per_tok: int = 8
    shared_expert_intermediate_size: int = 512

    def architecture(self) -> Architecture:
        return super().architecture()._replace(shared=_exists(self.shared_expert_intermediate_size), shared_gate=True)


class _Qwen3Vl(ModelConfig):
    num_experts_per_tok: int = 4

    def architecture(self) -> Architecture:
        return super().architecture()._replace(input_major=True)


class _GptOss(ModelConfig):
    num_experts_per_tok: int = 4
    swiglu_limit: float | None = None

    def architecture(self) -> Architecture:
        router, activation = Router(self.num_experts_per_tok), Activation("gpt_oss", limit=self.swiglu_limit)
        return Architecture(router, activation, layout="interleaved", input_major=True, biases=True)


class _Llama4(ModelConfig):
    num_experts_per_tok: int = 1

    def architecture(self) -> Architecture:
        router = Router(self.num_experts_per_tok, score="sigmoid", renormalize=False)
        return super().architecture()._replace(router=router, weight_on="input", input_major=True, shared=True)


class _Gemma4(ModelConfig, kw_only=True):
    top_k_experts: int
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6

    def architecture(self) -> Architecture:
        activation = _activation("hidden_activation", self.hidden_activation)
        return Architecture(Router(self.top_k_experts), activation, norm_eps=self.rms_norm_eps)


class _MiniMaxM2(ModelConfig):
    num_experts_per_tok: int = 8
    scoring_func: str = "sigmoid"

    def architecture(self) -> Architecture:
        return Architecture(self._router(), _activation("hidden_act", self.hidden_act), choice_bias=True)

    def _router(self, scale: float = 1.0) -> Router:
        check_supported("scoring_func", self.scoring_func, ("sigmoid",))
        return Router(self.num_experts_per_tok, score="sigmoid", scale=scale)


class _MiniMaxM3(_MiniMaxM2):
    num_experts_per_tok: int = 4
    routed_scaling_factor: float = 2.0
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702
    shared_intermediate_size: int = 3072

    def architecture(self) -> Architecture:
        router, shared = self._router(self.routed_scaling_factor), _exists(self.shared_intermediate_size)
        activation = Activation("gpt_oss", limit=self.swiglu_limit, alpha=self.swiglu_alpha)
        return Architecture(router, activation, choice_bias=True, shared=shared)


class _DeepSeekV2(ModelConfig, kw_only=True):
    num_experts_per_tok: int
    scoring_func: str | None = None
    topk_method: str = "greedy"
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0
    n_group: int | None = None
    topk_group: int | None = None
    n_shared_experts: int | None = None

    def architecture(self) -> Architecture:
        check_supported("scoring_func", self.scoring_func or "softmax", ("softmax",))
        check_supported("topk_method", self.topk_method, ("greedy", "group_limited_greedy"))
        if self.norm_topk_prob:
            raise ValueError("norm_topk_prob: true is not supported, as implementations of DeepSeek-V2 disagree on it")
        options: dict[str, Any] = {"scale": self.routed_scaling_factor, "renormalize": False, "group_score": "max"}
        if self.topk_method != "greedy":
            if self.n_group is None or self.topk_group is None:
                raise bad_value(
                    "n_group and topk_group", "both, with this topk_method", (self.n_group, self.topk_group)
                )
            options |= {"num_groups": self.n_group, "top_groups": self.topk_group}
        router = Router(self.num_experts_per_tok, **options)
        return super().architecture()._replace(router=router, shared=_exists(self.n_shared_experts))


class _DeepSeekV3(ModelConfig):
    num_experts_per_tok: int = 8
    scoring_func: str | None = None
    topk_method: str | None = None
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    n_group: int = 8
    topk_group: int = 4
    n_shared_experts: int | None = None

    def architecture(self) -> Architecture:
        check_supported("scoring_func", self.scoring_func or "sigmoid", ("sigmoid",))
        check_supported("topk_method", self.topk_method or "noaux_tc", ("noaux_tc",))
        router = Router(
            self.num_experts_per_tok,
            score="sigmoid",
            renormalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )
        return super().architecture()._replace(router=router, choice_bias=True, shared=_exists(self.n_shared_experts))


class _Glm5(_DeepSeekV3):
    n_group: int = 1
    topk_group: int = 1


class _Glm5Next(_Glm5):
    swiglu_limit: float = 10.0

    def architecture(self) -> Architecture:
        check_supported("hidden_act", self.hidden_act, ("silu",))  # its routed experts would not follow another
        return super().architecture()._replace(activation=Activation("silu", limit=self.swiglu_limit))


class _Glm4(_Glm5):
    routed_scaling_factor: float = 1.0


class _Glm4Lite(_Glm5):
    num_experts_per_tok: int = 4
    routed_scaling_factor: float = 1.8


class _NemotronH(_Glm4):
    num_experts_per_tok: int = 2
    mlp_hidden_act: str = "relu2"
    moe_latent_size: int | None = None

    def architecture(self) -> Architecture:
        if self.moe_latent_size is not None:
            raise ValueError("moe_latent_size: routed experts of another width than the shared one are not supported")
        activation = _activation("mlp_hidden_act", self.mlp_hidden_act)
        return super().architecture()._replace(activation=activation, layout="up", shared=True)


class _DeepSeekV4(ModelConfig):
    num_experts_per_tok: int = 6
    scoring_func: str = "sqrtsoftplus"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    expert_dtype: str | None = "fp8 or fp4"

    def architecture(self) -> Architecture:
        check_supported("scoring_func", self.scoring_func, _SCORES)
        router = Router(self.num_experts_per_tok, score=_SCORES[self.scoring_func], scale=self.routed_scaling_factor)
        activation = _activation("hidden_act", self.hidden_act, self.swiglu_limit)
        return Architecture(router, activation, choice_bias=True, shared=True)


ARCHITECTURES: dict[str, type[ModelConfig]] = {
    "deepseek_v2": _DeepSeekV2,
    "deepseek_v3": _DeepSeekV3,
    "deepseek_v32": _DeepSeekV3,
    "deepseek_v4": _DeepSeekV4,
    "gemma4_text": _Gemma4,
    "glm4_moe": _Glm4,
    "glm4_moe_lite": _Glm4Lite,
    "glm4v_moe_text": _Glm4,
    "glm5_next_text": _Glm5Next,
    "glm_moe_dsa": _Glm5,
    "gpt_oss": _GptOss,
    "granitemoe": ModelConfig,
    "kimi_k2": _DeepSeekV3,
    "llama4_text": _Llama4,
    "minimax": ModelConfig,
    "minimax_m2": _MiniMaxM2,
    "minimax_m3_vl_text": _MiniMaxM3,
    "mixtral": ModelConfig,
    "nemotron_h": _NemotronH,
    "olmoe": _Qwen3,
    "qwen2_moe": _Qwen2,
    "qwen3_5_moe_text": _Qwen35,
    "qwen3_moe": _Qwen3,
    "qwen3_next": _Qwen3Next,
    "qwen3_vl_moe_text": _Qwen3Vl,
}
# Models with more than text, and the architecture of their `text_config`.
MULTIMODAL = {name.removesuffix("_text"): name for name in ARCHITECTURES if name.endswith("_text")}
MULTIMODAL["kimi_k25"] = "deepseek_v3"

# What transformers calls an expert's linear layers, where that is unusual, and the architectures for which it has none.
LINEAR_NAMES = dict.fromkeys(("deepseek_v4", "minimax", "minimax_m2", "minimax_m3_vl", "mixtral"), ("w1", "w3", "w2"))
STACKED = {"gpt_oss", "granitemoe", "minimax_m3_vl_text"}
STACKED |= {name + ending for name in ("gemma4", "llama4", "qwen3_vl_moe") for ending in ("", "_text")}
