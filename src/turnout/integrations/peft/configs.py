"""Checks PEFT's configs: the options that our layer applies, and the layout in which an adapter was stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import peft

from ...errors import bad_value
from ...nn.peft_config import FactorLayout, read_layout

Projections = Mapping[str, bool]  # whether each is input-major, by its name

_UNAPPLIED = ("lora_dropout", "use_dora", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens", "use_qalora")
_STARTS = (True, False, "gaussian", "eva")  # the others read or change the base weights
_STORED = "_turnout_stored_fields"
_ADAPTED = "_turnout_projections"


def check_options(config: peft.LoraConfig, *excepted: str) -> None:
    check_installed()
    variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    for name in (*_UNAPPLIED, *variants):
        if name not in excepted and (value := getattr(config, name, None)):
            raise bad_value(name, "it to be off, as LoRA on experts does not apply it", repr(value))
    if config.init_lora_weights not in _STARTS:
        raise bad_value("init_lora_weights", f"one of {_STARTS} for LoRA on experts", repr(config.init_lora_weights))


def check_installed() -> None:
    if FactorLayout(peft_version=peft.__version__).is_transposed(False):
        raise ImportError(f"PEFT {peft.__version__} lays out LoRA on experts transposed: pip install 'peft>=0.22'")


def keep_stored(config: Any, fields: dict[str, Any]) -> None:
    """For a config that was read. PEFT drops the keys that it does not know, and rewrites the targets."""
    setattr(config, _STORED, fields)


def adapted_by(config: Any) -> Projections:
    """Those on which our layers hold this config's adapter."""
    return getattr(config, _ADAPTED, {})


def note_adapted(config: Any, projections: Projections) -> None:
    setattr(config, _ADAPTED, {**adapted_by(config), **projections})


def check_stored(config: Any, projections: Projections) -> None:
    """Raises if PEFT would misread the factors that were stored with this config."""
    if not projections or (fields := getattr(config, _STORED, None)) is None:
        return
    layout = read_layout(fields, [field.name for field in dataclasses.fields(config)])
    way_out = "turnout.nn.load_lora reads it, if it holds only the experts' factors."
    # An adapter from when experts were linear layers has no stacks, and PEFT builds them in today's layout.
    stacked = {target.rpartition(".")[2] for target in fields.get("target_parameters") or ()}
    if any(layout.is_transposed(projections[name]) for name in stacked & projections.keys()):
        raise ValueError(
            f"peft_version: {layout.writer} stored the experts' factors transposed, as all did up to 0.18, and PEFT "
            f"would misread them. {way_out}"
        )
    if any(map(layout.is_grouped_by_expert, projections)):
        raise ValueError(f"lora_B_layout: PEFT would misread an adapter that is 'grouped_by_expert'. {way_out}")
