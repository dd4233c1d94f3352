"""Adapters as PEFT stores them for `target_parameters`.

A is [E * rank, in], expert by expert, and B is [out, rank * E], rank by rank. PEFT wraps a module once for each of its
targeted parameters, the first innermost, so a key has one "base_layer" for each target that comes after its own.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..checkpoints.files import read_json
from ..errors import bad_value
from .adapters import Factors, Site, attach, find_sites

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_UNSUPPORTED = ("use_dora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "layer_replication")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too


def save_lora(model: torch.nn.Module, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes the experts' LoRA factors to `folder`, where `load_lora` and `peft.PeftModel` can read them."""
    tensors, targets = {}, {}
    for path, site in find_sites(model).items():
        adapter = site.module._modules.get("adapter", {})
        for name, key in _keys(path, adapter).items():
            factors = adapter[name]
            tensors[f"{key}.lora_A.weight"] = factors.a.detach().flatten(0, 1).cpu().contiguous()
            tensors[f"{key}.lora_B.weight"] = factors.b.detach().permute(1, 2, 0).flatten(1).cpu().contiguous()
            targets[_join(path, name)] = factors.a.shape[1], factors.a.shape[1] * factors.scale
    if not targets:
        raise bad_value("model", "one with LoRA on its experts", "one without")
    usual = Counter(targets.values()).most_common(1)[0][0]
    unusual = {re.escape(target): sizes for target, sizes in targets.items() if sizes != usual}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "r": usual[0],
        "lora_alpha": usual[1],
        "rank_pattern": {pattern: rank for pattern, (rank, _) in unusual.items()},
        "alpha_pattern": {pattern: alpha for pattern, (_, alpha) in unusual.items()},
        "target_modules": [],
        "target_parameters": list(targets),
    }
    folder = Path(folder)
    if not overwrite and ((folder / CONFIG).exists() or (folder / WEIGHTS).exists()):
        raise FileExistsError(f"{folder}: holds an adapter already; pass overwrite=True to replace it")
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def load_lora(model: torch.nn.Module, folder: str | os.PathLike[str], *, freeze: bool = True) -> None:
    """Adds the adapter that `save_lora` or PEFT wrote to `folder`, ready to train on. `freeze` is as in `add_lora`.

    An adapter that holds anything but LoRA for routed experts is refused, and the model is left as it was.
    """
    sites, folder = find_sites(model), Path(folder)
    config = _read_config(folder / CONFIG)
    try:
        tensors = load_file(folder / WEIGHTS)
    except SafetensorError as error:
        raise ValueError(f"{folder / WEIGHTS}: truncated or damaged ({error})") from error

    factors: dict[str, dict[str, Factors]] = {}
    for path, site in sites.items():
        names = [name for name in site.shapes if _is_targeted(_join(path, name), config["target_parameters"])]
        for name, key in _keys(path, names).items():
            rank, alpha = (_setting(config, field, _join(path, name)) for field in ("r", "lora_alpha"))
            a, b = _take_factors(tensors, key, site, name, rank, folder / WEIGHTS)
            factors.setdefault(path, {})[name] = Factors(
                a, b, alpha / (rank**0.5 if config.get("use_rslora") else rank)
            )
    if tensors or not factors:
        got = f"{len(tensors)} other tensors, such as {next(iter(tensors))}" if tensors else "none"
        raise bad_value(str(folder / WEIGHTS), "only LoRA factors for this model's routed experts", got)
    attach(model, sites, factors, freeze)


def _read_config(file: Path) -> dict[str, Any]:
    config = read_json(file)
    if config.get("peft_type") != "LORA":
        raise bad_value(f"{file}: peft_type", "'LORA'", repr(config.get("peft_type")))
    for field in _UNSUPPORTED:
        if config.get(field):
            raise bad_value(f"{file}: {field}", "it to be off", repr(config[field]))
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise bad_value(f"{file}: init_lora_weights", "one that leaves the weights alone", config["init_lora_weights"])
    for field, kinds in (("r", int), ("lora_alpha", int | float), ("target_parameters", list)):
        if not isinstance(config.get(field), kinds) or not config[field]:
            raise bad_value(f"{file}: {field}", "it to be set, for LoRA on experts", repr(config.get(field)))
    return config


def _is_targeted(target: str, endings: list[str]) -> bool:
    return any(f".{target}".endswith(f".{ending}") for ending in endings)


def _setting(config: dict[str, Any], field: str, target: str) -> Any:
    patterns = config.get("rank_pattern" if field == "r" else "alpha_pattern") or {}
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", target)), config[field])


def _take_factors(
    tensors: dict[str, torch.Tensor], key: str, site: Site, name: str, rank: int, file: Path
) -> tuple[torch.Tensor, torch.Tensor]:
    def take(letter: str, *shape: int) -> torch.Tensor:
        tensor = tensors.pop(f"{key}.lora_{letter}.weight", None)
        if tensor is None or tensor.shape != shape:
            got = "no such tensor" if tensor is None else list(tensor.shape)
            raise bad_value(f"{file}: {key}.lora_{letter}.weight", f"shape {list(shape)}", got)
        return tensor.to(site.device, torch.float32, copy=True)

    experts, outputs, inputs = site.shapes[name]
    a, b = take("A", experts * rank, inputs), take("B", outputs, rank * experts)
    return a.view(experts, rank, inputs), b.view(outputs, rank, experts).permute(2, 0, 1).contiguous()


def _keys(path: str, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    module = _join("base_model.model", path)
    return {name: module + ".base_layer" * (len(names) - 1 - index) for index, name in enumerate(names)}


def _join(*parts: str) -> str:
    return ".".join(filter(None, parts))
