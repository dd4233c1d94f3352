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

import torch
from safetensors.torch import save_file

from ..checkpoints.reading import open_tensors
from ..checkpoints.writing import replace_files
from ..errors import bad_value
from ..formats import dense
from .adapters import Factors, Site, attach, find_sites

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def save_lora(model: torch.nn.Module, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes the experts' LoRA factors to `folder`, where `load_lora` and `peft.PeftModel` can read them."""
    tensors, targets = {}, {}
    for path, site in find_sites(model).items():
        adapter = getattr(site.module, "adapter", {})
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
    folder = Path(folder).expanduser()
    if not overwrite and ((folder / CONFIG).exists() or (folder / WEIGHTS).exists()):
        raise FileExistsError(f"{folder}: holds an adapter already; pass overwrite=True to replace it")
    folder.mkdir(parents=True, exist_ok=True)
    writers = {
        WEIGHTS: lambda path: save_file(tensors, path, metadata={"format": "pt"}),
        CONFIG: lambda path: path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8"),
    }
    replace_files(folder, writers)


def load_lora(model: torch.nn.Module, folder: str | os.PathLike[str], *, freeze: bool = True) -> None:
    """Adds the adapter that `save_lora` or PEFT wrote to `folder`, ready to train on. `freeze` is as in `add_lora`.

    An adapter that holds anything but LoRA for routed experts is refused, and the model is left as it was.
    """
    from .peft_config import read_config  # `import turnout` does without msgspec

    sites, folder = find_sites(model), Path(folder).expanduser()
    config, file = read_config(folder / CONFIG), open_tensors(folder / WEIGHTS)
    tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - it is no dict

    factors: dict[str, dict[str, Factors]] = {}
    for path, site in sites.items():
        names = [name for name in site.shapes if config.covers(_join(path, name))]
        for name, key in _keys(path, names).items():
            rank, scale = config.rank_and_scale(_join(path, name))
            a, b = _take_factors(tensors, key, site, name, rank, folder / WEIGHTS)
            factors.setdefault(path, {})[name] = Factors(a, b, scale)
    if tensors or not factors:
        got = f"{len(tensors)} other tensors, such as {next(iter(tensors))}" if tensors else "none"
        raise bad_value(str(folder / WEIGHTS), "only LoRA factors for this model's routed experts", got)
    attach(model, sites, factors, freeze)


def _take_factors(
    tensors: dict[str, torch.Tensor], key: str, site: Site, name: str, rank: int, file: Path
) -> tuple[torch.Tensor, torch.Tensor]:
    def take(letter: str, *shape: int) -> torch.Tensor:
        tensor = tensors.pop(f"{key}.lora_{letter}.weight", None)
        if tensor is None or tensor.shape != shape:
            got = "no such tensor" if tensor is None else list(tensor.shape)
            raise bad_value(f"{file}: {key}.lora_{letter}.weight", f"shape {list(shape)}", got)
        if tensor.dtype not in (*dense.DTYPES, torch.float64):
            raise bad_value(f"{file}: {key}.lora_{letter}.weight", "floating-point values", tensor.dtype)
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
