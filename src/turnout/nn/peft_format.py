"""Adapters as PEFT stores them for `target_parameters`.

A is [E * rank, in], expert by expert, and B is [out, rank * E], rank by rank. PEFT wraps a module once for each of its
targeted parameters, the first innermost, so a key has one "base_layer" for each target that comes after its own.
"""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file

from ..checkpoints.reading import open_tensors
from ..checkpoints.writing import replace_files, write_json
from ..errors import bad_value
from ..formats import dense
from ..weights import Lora
from .distributed import write_once
from .libraries import Loras, Site
from .lora import attach, held_loras, plain_path, require_sites, unwrap

if TYPE_CHECKING:
    from .peft_config import AdapterConfig

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_VERSION = "0.22.0"  # whose layout this is


def to_matrices(lora: Lora) -> tuple[torch.Tensor, torch.Tensor]:
    """PEFT's A and B."""
    return lora.a.flatten(0, 1), lora.b.permute(1, 2, 0).flatten(1)


def from_matrices(a: torch.Tensor, b: torch.Tensor, experts: int, scale: float) -> Lora:
    return Lora(a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1).contiguous(), scale)


def save_lora(model: torch.nn.Module, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes the experts' LoRA factors to `folder`, where `load_lora` and `peft.PeftModel` can read them.

    Under FSDP2 every rank must call it. The files are complete when it returns.
    """
    sites, folder = require_sites(model), Path(folder).expanduser()
    if not (loras := held_loras(model, sites)):
        raise bad_value("model", "one with LoRA on its experts", "one without")
    _warn_of_other_factors(model, sites)

    def write() -> None:
        if not overwrite and ((folder / CONFIG).exists() or (folder / WEIGHTS).exists()):
            raise FileExistsError(f"{folder}: holds an adapter already; pass overwrite=True to replace it")
        write_adapter(folder, loras, getattr(model, "name_or_path", None))

    write_once(folder, write, model.parameters())


def write_adapter(folder: Path, by_site: dict[str, Loras], base_model: str | None) -> None:
    tensors, targets = {}, {}
    for path, loras in by_site.items():
        for name, key in _keys(path, loras).items():
            for letter, matrix in zip("AB", to_matrices(loras[name]), strict=True):
                tensors[f"{key}.lora_{letter}.weight"] = matrix.cpu().contiguous()
            rank = loras[name].a.shape[1]
            targets[target_of(path, name)] = rank, rank * loras[name].scale
    usual = Counter(targets.values()).most_common(1)[0][0]
    unusual = {re.escape(target): sizes for target, sizes in targets.items() if sizes != usual}
    config = {
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "base_model_name_or_path": base_model or None,
        "r": usual[0],
        "lora_alpha": usual[1],
        "rank_pattern": {pattern: rank for pattern, (rank, _) in unusual.items()},
        "alpha_pattern": {pattern: alpha for pattern, (_, alpha) in unusual.items()},
        "target_modules": [],
        "target_parameters": list(targets),
    }
    writers = {
        WEIGHTS: lambda path: save_file(tensors, path, metadata={"format": "pt"}),
        CONFIG: lambda path: write_json(path, config),
    }
    folder.mkdir(parents=True, exist_ok=True)
    replace_files(folder, writers)


def _warn_of_other_factors(model: torch.nn.Module, sites: dict[str, Site]) -> None:
    holders = (
        plain_path(name.partition(".lora_")[0]) for name, _ in unwrap(model).named_parameters() if ".lora_" in name
    )
    if other := next((path for path in holders if path not in sites), None):
        message = f"save_lora writes the experts' factors only, and not those of {other}. save_pretrained writes both."
        warnings.warn(message, stacklevel=3)


def load_lora(model: torch.nn.Module, folder: str | os.PathLike[str], *, freeze: bool = True) -> None:
    """Adds the adapter that `save_lora` or PEFT wrote to `folder`, ready to train on. `freeze` is as in `add_lora`.

    An adapter that holds anything but LoRA for routed experts is refused, and the model is left as it was.
    """
    from .peft_config import read_config  # `import turnout` does without msgspec

    sites, folder = require_sites(model), Path(folder).expanduser()
    config, file = read_config(folder / CONFIG), open_tensors(folder / WEIGHTS)
    tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - it is no dict

    loras: dict[str, Loras] = {}
    for path, site in sites.items():
        names = [name for name in site.shapes if is_targeted(target_of(path, name), config.target_parameters)]
        for name, key in _keys(path, names).items():
            loras.setdefault(path, {})[name] = _take_lora(tensors, key, config, path, site, name, folder / WEIGHTS)
    if tensors or not loras:
        got = f"{len(tensors)} other tensors, such as {next(iter(tensors))}" if tensors else "none"
        raise bad_value(str(folder / WEIGHTS), "only LoRA factors for this model's routed experts", got)
    if config.lora_dropout:
        warnings.warn(f"{folder / CONFIG}: lora_dropout is not applied in further training", stacklevel=2)
    attach(model, sites, loras, freeze)


def _take_lora(
    tensors: dict[str, torch.Tensor], key: str, config: "AdapterConfig", path: str, site: Site, name: str, file: Path
) -> Lora:
    (rank, scale), (experts, outputs, inputs) = config.rank_and_scale(target_of(path, name)), site.shapes[name]
    is_transposed = config.is_transposed(site.is_input_major)

    def take(letter: str, *shape: int) -> torch.Tensor:
        tensor = tensors.pop(f"{key}.lora_{letter}.weight", None)
        if tensor is None or tensor.shape != shape:
            got = "no such tensor" if tensor is None else list(tensor.shape)
            cause = f", transposed as {config.writer} wrote it" * is_transposed
            raise bad_value(f"{file}: {key}.lora_{letter}.weight", f"shape {list(shape)}{cause}", got)
        if tensor.dtype not in (*dense.DTYPES, torch.float64):
            raise bad_value(f"{file}: {key}.lora_{letter}.weight", "floating-point values", tensor.dtype)
        return tensor.to(site.device, torch.float32, copy=True)

    if is_transposed:
        outputs, inputs = inputs, outputs
    a, b = take("A", experts * rank, inputs), take("B", outputs, rank * experts)
    if config.is_grouped_by_expert(name):
        b = b.unflatten(1, (experts, rank)).mT.flatten(1)
    lora = from_matrices(a, b, experts, scale)
    return Lora(lora.b.mT.contiguous(), lora.a.mT.contiguous(), scale) if is_transposed else lora


def is_targeted(target: str, endings: Iterable[str]) -> bool:
    """`endings` are a config's `target_parameters`."""
    return any(f".{target}".endswith(f".{ending}") for ending in endings)


def _keys(path: str, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    module = target_of("base_model.model", path)
    return {name: module + ".base_layer" * (len(names) - 1 - index) for index, name in enumerate(names)}


def target_of(*parts: str) -> str:
    return ".".join(filter(None, parts))
