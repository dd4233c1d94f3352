"""What PEFT's adapter_config.json says about LoRA on `target_parameters`."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..checkpoints.reading import naming, read_json
from ..checkpoints.schemas import check_supported, compile_pattern, parse
from ..errors import bad_value
from .peft_format import PEFT_VERSION

_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too
_NAMING_KEYS = ("peft_type", "base_model_name_or_path", "target_modules")
# These say how the factors were started or stored, or concern other layers, whose tensors are refused.
_INERT_KEYS = (
    *("auto_mapping", "revision", "task_type", "inference_mode", "runtime_config", "init_lora_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "megatron_core"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "bias", "modules_to_save", "qalora_group_size"),
    *("trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
)
_PEFTS_OWN_KEYS = {"inference_mode", "auto_mapping", "megatron_core", "qalora_group_size"}  # that nobody adds by hand
_Packing = Literal["rank_major", "grouped_by_expert"]


class _Kind(msgspec.Struct):
    peft_type: str
    init_lora_weights: bool | str | None = None


class _UnslothParameter(msgspec.Struct):
    lora_B_layout: _Packing | None = None


class _UnslothRecord(_UnslothParameter):
    lora_A_layout: Literal["grouped_by_expert"] | None = None
    parameters: dict[str, _UnslothParameter] = {}


class FactorLayout(msgspec.Struct, kw_only=True):
    """How the factors lie in their tensors."""

    peft_version: str | None = None
    lora_B_layout: _Packing | None = None
    unsloth_fused_expert_lora: _UnslothRecord | None = None

    @property
    def writer(self) -> str:
        return f"PEFT {self.peft_version or '0.17 or before'}"

    def is_transposed(self, is_input_major: bool) -> bool:
        """Up to 0.18, PEFT took every stack for input-major. 0.19.0 had both kinds the wrong way round."""
        found = re.match(r"(\d+)\.(\d+)\.?(\d*)", self.peft_version or "0.17")
        if found is None:
            raise bad_value("peft_version", "a version, such as '0.22.0'", repr(self.peft_version))
        version = tuple(int(part or 0) for part in found.groups())
        return version == (0, 19, 0) or (version < (0, 19) and not is_input_major)

    def is_grouped_by_expert(self, name: str) -> bool:
        """Whether that projection's B has its columns expert by expert."""
        record = self.unsloth_fused_expert_lora or _UnslothRecord()
        own = record.parameters.get(name, _UnslothParameter())
        return (own.lora_B_layout or record.lora_B_layout or self.lora_B_layout) == "grouped_by_expert"


class AdapterConfig(FactorLayout):
    target_parameters: list[str]  # endings of parameters' paths
    r: int
    lora_alpha: float
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None
    lora_dropout: float | None = None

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
        check_keys(fields, {*AdapterConfig.__struct_fields__, *_INERT_KEYS, *_NAMING_KEYS})
        config = parse(_dated(fields), AdapterConfig)
        _check_setting("r", {"": config.r})
        _check_setting("lora_alpha", {"": config.lora_alpha})
        _check_setting("rank_pattern", config.rank_pattern or {})
        _check_setting("alpha_pattern", config.alpha_pattern or {})
        return config


def read_layout(fields: dict[str, Any], applied: Collection[str]) -> FactorLayout:
    """For a config of which someone else applies those keys."""
    check_keys(fields, {*FactorLayout.__struct_fields__, *_INERT_KEYS, *applied})
    return parse(_dated(fields), FactorLayout)


def check_keys(fields: dict[str, Any], known: Collection[str]) -> None:
    for name, value in fields.items():
        if value and name not in known:
            raise bad_value(name, "it to be off or absent, as Turnout does not apply it to experts", repr(value))


def _dated(fields: dict[str, Any]) -> dict[str, Any]:
    """Neither our first release nor PEFT before 0.18 gave a version. Their other keys tell them apart."""
    return fields if fields.keys() & _PEFTS_OWN_KEYS else {"peft_version": PEFT_VERSION} | fields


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
