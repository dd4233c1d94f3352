"""What PEFT's adapter_config.json says about LoRA on `target_parameters`."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..checkpoints.reading import naming, read_json
from ..checkpoints.schemas import check_supported, compile_pattern, parse
from ..errors import bad_value

_UNSUPPORTED = ("use_dora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "layer_replication")
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too


class _Kind(msgspec.Struct):
    peft_type: str
    init_lora_weights: bool | str | None = None


class AdapterConfig(msgspec.Struct):
    target_parameters: list[str]  # endings of parameters' paths
    r: int
    lora_alpha: float
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None

    def covers(self, target: str) -> bool:
        return any(f".{target}".endswith(f".{ending}") for ending in self.target_parameters)

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        rank, alpha = _look_up(target, self.rank_pattern, self.r), _look_up(target, self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def read_config(path: Path) -> AdapterConfig:
    fields = read_json(path)
    with naming(path):
        kind = parse(fields, _Kind)
        check_supported("peft_type", kind.peft_type, ("LORA",))
        if kind.init_lora_weights not in _PLAIN_STARTS:
            raise bad_value("init_lora_weights", "one that leaves the weights alone", repr(kind.init_lora_weights))
        for name in _UNSUPPORTED:
            if fields.get(name):
                raise bad_value(name, "it to be off", repr(fields[name]))
        config = parse(fields, AdapterConfig)
        _check_setting("r", {"": config.r})
        _check_setting("lora_alpha", {"": config.lora_alpha})
        _check_setting("rank_pattern", config.rank_pattern or {})
        _check_setting("alpha_pattern", config.alpha_pattern or {})
        return config


def _check_setting(name: str, values: Mapping[str, float]) -> None:
    for pattern, value in values.items():
        compile_pattern(name, _ending(pattern))
        if not 0 < value < math.inf:
            raise bad_value(name, "a positive number", value)


def _look_up(target: str, exceptions: Mapping[str, Any] | None, usual: Any) -> Any:
    """The first pattern that matches gives the value."""
    return next((value for key, value in (exceptions or {}).items() if re.fullmatch(_ending(key), target)), usual)


def _ending(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"
