"""The shapes of well-known MoE layers, filled with random weights."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..activations import Activation
from ..checkpoints import LoadedLayer
from ..routing import Router
from ..testing import random_experts, random_rows
from ..weights import Experts, Placement, projections


class Preset(NamedTuple):
    format: str
    hidden: int
    intermediate: int
    experts: int
    router: Router
    activation: Activation = Activation("silu")
    held: int | None = None  # one rank's share of the experts
    fp8_input: bool = False
    block: tuple[int, int | None] | None = None
    zero_points: bool = False
    precision: str = "fast"

    @property
    def weight_bytes(self) -> int:
        weights = projections(_random_experts(self, torch.device("meta")))
        return sum(tensor.nbytes for weight in weights for tensor in weight.tensors().values())


def _v4(top_k: int, scale: float = 1.0) -> Router:
    return Router(top_k, score="sqrt_softplus", scale=scale)


_V3 = Router(8, score="sigmoid", scale=2.5, num_groups=8, top_groups=4)
_CLAMPED, _GPT_OSS = Activation("silu", limit=10), Activation("gpt_oss")
PRESETS = {
    "granite-1b": Preset("dense", 1024, 512, 32, Router(8)),
    "mixtral-8x7b": Preset("dense", 4096, 14336, 8, Router(2)),
    "qwen3-30b": Preset("dense", 2048, 768, 128, Router(8)),
    "qwen3-30b-fp8": Preset("fp8_block", 2048, 768, 128, Router(8)),
    "qwen3-30b-awq": Preset("int4", 2048, 768, 128, Router(8), block=(1, 128), zero_points=True),
    "qwen3-30b-nvfp4": Preset("nvfp4", 2048, 768, 128, Router(8)),
    "qwen3-235b-tp4": Preset("fp8_block", 4096, 384, 128, Router(8)),
    "deepseek-v3-ep8": Preset("fp8_block", 7168, 2048, 256, _V3, held=32, fp8_input=True),
    "kimi-k2-ep8": Preset("fp8_block", 7168, 2048, 384, Router(8, score="sigmoid"), held=48),
    "kimi-k2-int4-ep8": Preset("int4", 7168, 2048, 384, Router(8, score="sigmoid"), held=48, block=(1, 32)),
    "glm-air-fp8-channel": Preset("fp8_block", 4096, 1408, 128, Router(8, score="sigmoid"), block=(1, None)),
    "gpt-oss-20b": Preset("mxfp4", 2880, 2880, 32, Router(4), _GPT_OSS),
    "gpt-oss-120b": Preset("mxfp4", 2880, 2880, 128, Router(4), _GPT_OSS),
    "deepseek-v4-flash": Preset("mxfp4", 4096, 2048, 256, _v4(6, 1.5), _CLAMPED),
    "deepseek-v4-flash-w4a8": Preset("mxfp4", 4096, 2048, 256, _v4(6, 1.5), _CLAMPED, precision="fp8"),
    "deepseek-v4-pro": Preset("mxfp4", 7168, 3072, 384, _v4(6, 2.5), _CLAMPED),
    "deepseek-v4.1-flash": Preset("mxfp4", 5120, 2304, 384, _v4(6), _CLAMPED),
    "deepseek-v4.1-flash-draft": Preset("mxfp4", 5120, 2304, 128, _v4(3), _CLAMPED),
}


def random_layer(preset: Preset, device: torch.device) -> LoadedLayer:
    weight = random_rows(preset.experts, preset.hidden, device=device, seed=1) * preset.hidden**-0.5
    bias = None if preset.router.score == "softmax" else 0.01 * random_rows(1, preset.experts, device=device)[0]
    experts = _random_experts(preset, device)
    return LoadedLayer(experts=experts, router=preset.router, router_weight=weight, choice_bias=bias)


def _random_experts(preset: Preset, device: torch.device) -> Experts:
    like_gpt_oss = preset.activation == _GPT_OSS
    experts = random_experts(
        preset.held or preset.experts,
        preset.hidden,
        preset.intermediate,
        format=preset.format,
        block=preset.block,
        bias=like_gpt_oss,
        layout="interleaved" if like_gpt_oss else "gate_up",
        device=device,
        activation=preset.activation,
        placement=Placement(total=preset.experts) if preset.held else None,
    )
    return experts if preset.zero_points else experts.map(lambda weight: replace(weight, zero_point=None))
