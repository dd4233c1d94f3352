"""The layers on which Turnout and its peers are compared, and their inputs."""

from typing import NamedTuple

import torch
from harness import DEVICE

from turnout import Experts, Router, testing
from turnout.cli.presets import PRESETS, random_layer
from turnout.formats import fp8_block

LAYERS = ("deepseek-v3-ep8", "qwen3-30b-fp8", "qwen3-30b", "mixtral-8x7b", "gpt-oss-20b", "deepseek-v4-flash")
TOKENS = (1, 8, 64, 256, 1024, 4096, 16384)


class Layer(NamedTuple):
    experts: Experts  # in checkpoint layout
    router: Router
    choice_bias: torch.Tensor | None
    fp8_input: bool
    max_tokens: int


class Batch(NamedTuple):
    x: torch.Tensor
    logits: torch.Tensor
    x_scale: torch.Tensor | None = None


def make_layer(name: str, max_tokens: int, device: torch.device = DEVICE) -> Layer:
    """A preset with random weights. DeepSeek-V3 keeps its grouped router; the rest use softmax, as every peer can."""
    preset = PRESETS[name]
    loaded = random_layer(preset, device)
    if preset.router.num_groups == 1:
        return Layer(loaded.experts, Router(preset.router.top_k), None, preset.fp8_input, max_tokens)
    assert loaded.choice_bias is not None
    return Layer(loaded.experts, preset.router, loaded.choice_bias.float(), preset.fp8_input, max_tokens)


def make_batch(layer: Layer, tokens: int, skew: float, seed: int) -> Batch:
    """Logits are standard normal, plus a fixed liking for some experts whose deviation is `skew`."""
    total, device = layer.experts.total_experts, layer.experts.down.data.device
    liking = testing.random_rows(1, total, dtype=torch.float32, seed=2).to(device)
    logits = testing.random_rows(tokens, total, dtype=torch.float32, device=device, seed=2 * seed) + skew * liking
    x = testing.random_rows(tokens, layer.experts.hidden_size, device=device, seed=2 * seed + 1)
    x[5::16] *= 8  # large enough to reach the activations' clamps
    if not layer.fp8_input:
        return Batch(x, logits)
    codes, scale = fp8_block.encode(x[None], (1, fp8_block.BLOCK[1]))
    return Batch(codes[0], logits, scale[0])
