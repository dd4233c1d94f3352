"""A checkpoint's config.json: its architecture, its quantisation, and where its weights are."""

from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec

from ..errors import bad_value
from .architectures import ARCHITECTURES, MULTIMODAL, Architecture
from .quantization import ProducerConfig, read_quantization
from .reading import naming, read_json
from .schemas import check_supported, parse


class CheckpointConfig(NamedTuple):
    architecture: Architecture
    quantization: ProducerConfig | None
    weights_file: str | None
    model_type: str


class _Outline(msgspec.Struct):
    model_type: str
    text_config: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    transformers_weights: str | None = None


def read_config(path: Path) -> CheckpointConfig:
    fields = read_json(path)
    with naming(path):
        outline = parse(fields, _Outline)
        check_supported("model_type", outline.model_type, ARCHITECTURES.keys() | MULTIMODAL.keys())
        model_type, where = outline.model_type, ""
        if model_type in MULTIMODAL:
            where = "text_config"
            fields = parse(outline.text_config, dict[str, Any], where)
            model_type = MULTIMODAL[model_type]
            if outline.model_type == "kimi_k25":  # the only one that may hold any model
                model_type = parse(fields.get("model_type", model_type), str, f"{where}.model_type")
                check_supported(f"{where}.model_type", model_type, ARCHITECTURES)
        model = parse(fields, ARCHITECTURES[model_type], where)
        stated = outline.quantization_config or fields.get("quantization_config")
        quantization = read_quantization(stated, expert_dtype=model.expert_dtype) if stated else None
        weights_file = _weights_file(outline.transformers_weights)
        return CheckpointConfig(model.architecture(), quantization, weights_file, outline.model_type)


def _weights_file(name: str | None) -> str | None:
    if name is not None:
        inside = not name.startswith("/") and ".." not in PurePosixPath(name).parts
        if not inside or not name.endswith((".safetensors", ".safetensors.index.json")):
            raise bad_value("transformers_weights", "a safetensors file or index in the checkpoint", repr(name))
    return name
