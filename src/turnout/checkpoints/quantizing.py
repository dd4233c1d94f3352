"""Quantises a checkpoint's routed experts from one folder to another, with little more than a shard in memory."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..convert.quantization import dequantize, quantize
from ..convert.stacking import copy_to, stack_experts
from ..errors import check_choice
from ..formats import QUANTIZED
from ..weights import Experts, Weight, projections
from .architectures import LINEAR_NAMES, STACKED
from .block import BESIDE_THE_ROUTER, ROUTERS, MoeBlock, moe_prefixes
from .experts import ROUTED, each_routed
from .export import ExpertNames, Export, usual_linears
from .files import CONFIG, MODELOPT_CONFIG, Checkpoint
from .linears import expanded
from .quantization import CODES
from .quantization.writers import Tensors
from .reading import read_json
from .shards import ShardWriter
from .writing import write_json

_LAYER = re.compile(r".*?\.\d+\.")
_EXPERTS = re.compile(r"(.*\.experts)\.")
_CONFIGS = (CONFIG, MODELOPT_CONFIG, "quantize_config.json", "quant_config.json", "quantization_config.json")
_DTYPES = {"float16": torch.float16, "float32": torch.float32}


class LayerReport(NamedTuple):
    layer: int
    error: float  # relative, in L2, over the weights of all its routed experts
    before: int  # bytes
    after: int


class CheckpointQuantizer:
    """Checks the checkpoint and the options when it is made, and writes nothing until `write`."""

    def __init__(self, checkpoint: Checkpoint, format: str, block: Any, zero_point: bool) -> None:
        check_choice("format", format, QUANTIZED)
        self._checkpoint, self._options = checkpoint, {"format": format, "block": block, "zero_point": zero_point}
        self._fields, self._files = read_json(checkpoint.config_path), checkpoint.locate_tensors()[1]
        self._names: dict[int, ExpertNames] = {}
        layers, model_type = {}, checkpoint.config.model_type
        routed: list[str] = []
        for layer, prefix in sorted(moe_prefixes(checkpoint).items()):
            first = next(self._read(layer))
            try:
                like = first.map(lambda weight: self._round(weight.map(lambda tensor: tensor.to("meta"))))
            except ValueError as error:
                raise ValueError(f"the experts of layer {layer} cannot be stored as {format}: {error}") from error
            linears = LINEAR_NAMES.get(model_type) or usual_linears(like)
            self._names[layer] = ExpertNames(f"{prefix}experts", linears, model_type in STACKED)
            layers[self._names[layer]] = like
            routed += [prefix + start for start in ROUTED]
            checkpoint.close()
        self._others: dict[str, list[str]] = defaultdict(list)  # by the layer that they are in
        starts = tuple(routed)
        for key in self._files:
            if not key.startswith(starts):
                self._others[found[0] if (found := _LAYER.match(key)) else ""].append(key)
        self.export = Export(model_type, layers, self._dense_modules())
        self.layers, self._copied = list(self._names), checkpoint.other_files()
        is_quantized = checkpoint.config.quantization is not None or MODELOPT_CONFIG in self._copied
        self._producer = checkpoint.quantization[1] if is_quantized else None  # so a cached model needs no request

    def write(self, folder: Path, device: torch.device) -> Iterator[LayerReport]:
        """Into an empty folder. The config comes last, so nothing loads the folder before then."""
        shards = ShardWriter(folder)
        for layer in self.layers:
            yield self._write_layer(layer, shards, device)
            shards.flush()
            self._checkpoint.close()
        for keys in self._others.values():
            shards.add(self._unquantized(keys))
            shards.flush()
            self._checkpoint.close()
        shards.finish()
        for name, path in self._copied.items():
            if name not in _CONFIGS:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
        write_json(folder / CONFIG, self._config())

    def _write_layer(self, layer: int, shards: ShardWriter, device: torch.device) -> LayerReport:
        names, held = self._names[layer], []
        sums, before, after = torch.zeros(2, dtype=torch.float64, device=device), 0, 0
        for number, stored in enumerate(self._read(layer)):
            expert = copy_to(stored, device)
            rounded = expert.map(self._round)
            for old, new in zip(projections(expert), projections(rounded), strict=True):
                values = dequantize(old, dtype=torch.float32)
                error = dequantize(new, dtype=torch.float32) - values
                sums += torch.stack([error.norm(), values.norm()]).double() ** 2
            before += sum(tensor.nbytes for tensor in stored.tensors())
            if self.export.has_stacks:
                held.append(copy_to(rounded, torch.device("cpu")))
            else:
                after += shards.add(self.export.tensors(names, rounded, number))
        if held:
            after += shards.add(self.export.tensors(names, stack_experts(held, len(held), torch.device("cpu"))))
        if not sums.isfinite().all():
            raise ValueError(f"{self._checkpoint.source}: the experts of layer {layer} hold values that are not finite")
        return LayerReport(layer, float((sums[0] / sums[1]).nan_to_num(0).sqrt()), before, after)

    def _read(self, layer: int) -> Iterator[Experts]:
        block = MoeBlock(self._checkpoint, layer, torch.device("cpu"))
        _, count, hidden = block.linear(block.require_linear(*ROUTERS), apart=BESIDE_THE_ROUTER).weight.shape
        return each_routed(block, self._checkpoint.config.architecture, count, hidden)

    def _round(self, weight: Weight) -> Weight:
        return quantize(weight, **self._options)

    def _dense_modules(self) -> set[str]:
        """Whatever may be a linear layer, and experts outside the decoder. A head that is tied has no tensor."""
        keys = [key for keys in self._others.values() for key in keys]
        modules = {module for module, _, leaf in (key.rpartition(".") for key in keys) if leaf in CODES}
        experts = {found[1] for key in keys if (found := _EXPERTS.match(key))}
        return {name for name in modules if "norm" not in name and not _EXPERTS.match(name)} | experts | {"lm_head"}

    def _unquantized(self, keys: list[str]) -> Tensors:
        """One config cannot describe the source's quantised layers beside the new experts, so they are expanded."""
        tensors = {key: self._checkpoint.read(self._files[key], key) for key in keys}
        if self._producer is None:
            return tensors
        stated = [each.get(name) for each in _with_text_config(self._fields) for name in ("dtype", "torch_dtype")]
        return expanded(tensors, self._producer, _DTYPES.get(next(filter(None, stated), ""), torch.bfloat16))

    def _config(self) -> dict[str, Any]:
        fields = json.loads(self._checkpoint.config_path.read_bytes())  # with its floats as they were written
        for each in _with_text_config(fields):
            for name in ("quantization_config", "expert_dtype", "transformers_weights"):
                each.pop(name, None)
        return fields | {"quantization_config": self.export.config()}


def _with_text_config(fields: dict[str, Any]) -> list[dict[str, Any]]:
    return [fields, fields.get("text_config") or {}]
