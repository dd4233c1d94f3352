"""The layer that a command was asked to run, and random batches for it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoints import load_experts
from ..checkpoints.layer import LoadedLayer, moe_arguments
from ..convert.prepare import prepare
from ..device import gpu_of
from ..dispatch.selection import GLUON
from ..errors import bad_value
from ..formats import fp8_block
from ..testing import random_rows
from .presets import PRESETS, random_layer

Batch = dict[str, Any]  # the arguments of `moe`, and of the oracle


class Workload(NamedTuple):
    name: str
    layer: LoadedLayer
    fp8_input: bool = False
    precision: str = "fast"  # unless another is asked for

    @property
    def device(self) -> torch.device:
        return self.layer.router_weight.device

    @property
    def device_name(self) -> str:
        gpu, threads = gpu_of(self.device), torch.get_num_threads()
        return gpu.name if gpu else f"CPU, {threads} thread{'s' * (threads > 1)}"

    def describe(self) -> str:
        experts = self.layer.experts
        held = "" if experts.placement is None else f"{experts.num_experts} of "
        shared = "" if experts.shared is None else " + 1 shared"
        stored = experts.down.format if experts.down.is_quantized else str(experts.down.data.dtype)
        return (
            f"{held}{experts.total_experts} experts{shared}, top {self.layer.router.top_k}, "
            f"H {experts.hidden_size}, I {experts.intermediate_size}, {stored.removeprefix('torch.')}"
        )

    def batch(self, tokens: int, seed: int = 0) -> Batch:
        experts, table = self.layer.experts, self.layer.expert_table
        dtype = torch.bfloat16 if experts.down.is_quantized else experts.down.data.dtype
        x = random_rows(tokens, experts.hidden_size, dtype=dtype, device=self.device, seed=2 + seed)
        token_ids = None
        if table is not None:
            token_ids = torch.randint(len(table), (tokens,), generator=torch.Generator().manual_seed(seed)).to(x.device)
        batch = moe_arguments(self.layer, x, token_ids)
        if self.fp8_input:
            codes, scale, *_ = fp8_block.encode(x[None].float(), (1, fp8_block.BLOCK[1]))
            assert scale is not None
            batch |= {"x": codes[0], "x_scale": scale[0]}
        return batch


def open_workload(model: str, layer: int | None, device_name: str | None, backend: str | None) -> Workload:
    """`model` is a preset, or, with a `layer`, a checkpoint."""
    device = choose_device(device_name)
    is_checkpoint = "/" in model or Path(model).exists()
    if model in PRESETS and (layer is None or not is_checkpoint):
        if layer is not None:
            raise bad_value("--layer", f"none for the preset {model}", layer)
        preset = PRESETS[model]
        workload = Workload(
            f"{model}, random weights", random_layer(preset, device), preset.fp8_input, preset.precision
        )
    elif not is_checkpoint:
        raise bad_value("MODEL", f"a folder, a hub id or a preset ({', '.join(PRESETS)})", repr(model))
    elif layer is None:
        raise ValueError(f"--layer: say which layer of {model} to run")
    else:
        workload = Workload(f"{model}, layer {layer}", load_experts(model, layer, device=device))
    if backend not in (None, *GLUON):
        return workload
    return workload._replace(layer=replace(workload.layer, experts=prepare(workload.layer.experts)))


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if name is None:
        name = gpus[0] if gpus and torch.cuda.get_device_capability(0) >= (8, 0) else "cpu"
    elif name == "cuda" and gpus:
        name = gpus[0]
    if name not in ("cpu", *gpus):
        raise bad_value("--device", "one that is present: " + ", ".join(("cpu", *gpus)), repr(name))
    return torch.device(name)
