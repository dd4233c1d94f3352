"""PEFT's wrappers and transformers' saving, as they bear on LoRA.

A model of either library may hold a `turnout.nn.MoE` without the transformers plugin, so this imports neither.
"""

import sys
from importlib import import_module
from typing import Any

import torch

from ..nn import ExpertsModule
from ..nn.libraries import LIBRARIES, ModelLibrary


def implementation_of(config: Any) -> str | None:
    return getattr(config, "_experts_implementation", None)


def report_implementation(config: Any, name: str | None) -> None:
    """In that config alone, and not in those of its parts."""
    config._experts_implementation_internal = name


def runs_on_turnout(module: Any) -> bool:
    return isinstance(module, ExpertsModule) or implementation_of(getattr(module, "config", None)) == "turnout"


def register_with_peft() -> None:
    try:
        import_module(".peft", __package__).register()
    except ImportError:
        if sys.modules.get("peft"):  # otherwise it is absent, or too old for this transformers, and nobody can use it
            raise


def follow_in_peft(model: torch.nn.Module) -> None:
    """For a model whose experts have come to Turnout, perhaps after PEFT wrapped them."""
    if hasattr(model, "peft_config"):
        import_module(".peft.adapters", __package__).replace_stock_layers(model)


def save_under_own_names(model: torch.nn.Module) -> None:
    """Stops `save_pretrained` from renaming keys to the original checkpoint's. `Trainer` resumes without renaming
    them back, and would leave out what we added."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["_weight_conversions"] = []


class _Models(ModelLibrary):
    def unwrap(self, model: torch.nn.Module) -> torch.nn.Module:
        if sys.modules.get("peft"):  # a model of our modules may meet it without any call of `register`
            register_with_peft()
        return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]

    def adapted(self, model: torch.nn.Module, modules: list[torch.nn.Module]) -> None:
        if not all(hasattr(module, "config") for module in modules):  # the plugin sees to a model's own experts
            save_under_own_names(model)


LIBRARIES.append(_Models())
