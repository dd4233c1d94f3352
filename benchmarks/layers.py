"""The layers on which Turnout and its peers are compared, and their inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from harness import DEVICE

from turnout import Experts, Router, Weight, reference, testing
from turnout.cli.presets import PRESETS, Preset, random_layer
from turnout.formats import fp8_block

QWEN3 = PRESETS["qwen3-30b"]
LAYERS = ("deepseek-v3-ep8", "qwen3-30b-fp8", "qwen3-30b", "mixtral-8x7b", "gpt-oss-20b", "deepseek-v4-flash")
TOKENS = (1, 8, 64, 256, 1024, 4096, 16384)
_UNTUNED = {  # no choice of kernel or tile was made on these
    "olmoe": Preset("dense", 2048, 1024, 64, Router(8)),
    "deepseek-v2-lite": Preset("dense", 2048, 1408, 64, Router(6)),
    "minimax-m2-ep4": Preset("fp8_block", 3072, 1536, 256, Router(8), held=64),
    "qwen3-coder-480b-tp4": Preset("fp8_block", 6144, 640, 160, Router(8)),
    "qwen3-next-mxfp4": Preset("mxfp4", 2048, 512, 512, Router(10)),
}


class Grid(NamedTuple):
    layers: Sequence[str]
    tokens: Sequence[int]


GRIDS = {
    "main": Grid(LAYERS, TOKENS),
    "other": Grid(("granite-1b", "qwen3-235b-tp4", "kimi-k2-ep8", "gpt-oss-120b"), (3, 24, 100, 700, 3000)),
    "decoding": Grid((*_UNTUNED, "deepseek-v4.1-flash"), (2, 4, 8, 16, 32)),
    "quantised": Grid(
        ("kimi-k2-int4-ep8", "qwen3-30b-awq", "qwen3-30b-nvfp4", "glm-air-fp8-channel", "deepseek-v4-flash-w4a8"),
        TOKENS,
    ),
}


class Batch(NamedTuple):
    x: torch.Tensor
    logits: torch.Tensor
    x_scale: torch.Tensor | None = None


class Layer(NamedTuple):
    experts: Experts  # in checkpoint layout
    router: Router
    choice_bias: torch.Tensor | None
    fp8_input: bool
    precision: str
    token_counts: Sequence[int]  # of the batches that it will be given
    is_on_ampere: bool = False

    def on_ampere(self) -> "Layer":
        """Ampere cannot multiply in FP8, so no engine gives it FP8 activations."""
        return self._replace(fp8_input=False, precision="fast", is_on_ampere=True)

    def arguments(self, batch: Batch, experts: Experts) -> dict[str, Any]:
        """Those of `turnout.moe`, with these experts as they are or prepared."""
        fixed = {"router": self.router, "choice_bias": self.choice_bias, "precision": self.precision}
        return batch._asdict() | fixed | {"experts": experts}

    def oracle(self, batch: Batch, rows: torch.Tensor) -> torch.Tensor:
        x, logits, x_scale = (None if tensor is None else tensor[rows] for tensor in batch)
        return reference.moe(x, logits, self.router, self.experts, choice_bias=self.choice_bias, x_scale=x_scale)


Forward = Callable[[Batch], torch.Tensor]


def make_layer(preset: str | Preset, token_counts: Sequence[int], device: torch.device = DEVICE) -> Layer:
    """With random weights. DeepSeek-V3 keeps its grouped router; the rest use softmax, as every peer can."""
    preset = (PRESETS | _UNTUNED)[preset] if isinstance(preset, str) else preset
    loaded, router, choice_bias = random_layer(preset, device), Router(preset.router.top_k), None
    if preset.router.num_groups > 1:
        assert loaded.choice_bias is not None
        router, choice_bias = preset.router, loaded.choice_bias.float()
    experts = loaded.experts.map(with_common_scales)
    return Layer(experts, router, choice_bias, preset.fp8_input, preset.precision, token_counts)


def with_common_scales(weight: Weight) -> Weight:
    """Narrows the scales to those that every peer holds exactly, so that all contenders have the same weights."""
    if weight.format == "int4":
        return replace(weight, scale=weight.scale.abs())
    if weight.format == "nvfp4":
        return replace(weight, global_scale=weight.global_scale[:, 0].contiguous())
    if weight.format == "fp8_block":
        return replace(weight, scale=weight.scale.bfloat16().float())
    return weight


def make_batch(layer: Layer, tokens: int, skew: float = 0.0, seed: int = 0) -> Batch:
    """Logits are standard normal, plus a fixed liking for some experts whose deviation is `skew`."""
    total, device = layer.experts.total_experts, layer.experts.down.data.device
    liking = testing.random_rows(1, total, dtype=torch.float32, seed=2).to(device)
    logits = testing.random_rows(tokens, total, dtype=torch.float32, device=device, seed=2 * seed) + skew * liking
    x = testing.random_rows(tokens, layer.experts.hidden_size, device=device, seed=2 * seed + 1)
    x[5::16] *= 8  # large enough to reach the activations' clamps
    if not layer.fp8_input:
        return Batch(x, logits)
    rounded = fp8_block.encode(x[None], (1, fp8_block.BLOCK[1]))
    return Batch(rounded.data[0], logits, rounded.scale[0])


def redraw(batch: Batch, layer: Layer, skew: float, seed: int) -> None:
    """In place, for the graphs that read it."""
    for tensor, fresh in zip(batch, make_batch(layer, len(batch.x), skew, seed), strict=True):
        if tensor is not None:
            tensor.copy_(fresh)
