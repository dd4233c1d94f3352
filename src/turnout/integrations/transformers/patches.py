"""Mistakes that transformers lets pass: asking in vain for Turnout, or for another implementation in its place."""

import warnings
from functools import cache
from typing import Any

from transformers import PreTrainedModel

from ...nn.patching import patch
from ..huggingface import follow_in_peft, implementation_of, report_implementation
from .experts import is_runnable
from .replacement import replacements
from .routers import note_routers


@cache
def patch_models() -> None:
    """transformers has no hook for when a model is built or switched, so those two methods are wrapped."""
    patch(PreTrainedModel, "post_init", _check_new_model)
    patch(PreTrainedModel, "set_experts_implementation", _switch)


def _check_new_model(stock: Any, model: PreTrainedModel) -> None:
    stock(model)
    if implementation_of(model.config) == "turnout":
        note_routers(model, is_new=True)
        _warn_of_unhooked_experts(model)


def _refuse_leaving(model: PreTrainedModel, experts_implementation: str | dict[str, str]) -> None:
    wanted: Any = experts_implementation
    for path, module in replacements(model).items():
        if isinstance(experts_implementation, dict):
            configs = (name for name in model.config.sub_configs if getattr(model.config, name) is module.config)
            wanted = experts_implementation.get(next(configs, ""), "turnout")
        if wanted != "turnout":
            raise ValueError(
                f"experts_implementation: only 'turnout' runs the quantised {path}, and not {wanted!r}. Call "
                "turnout.integrations.transformers.dequantize_experts(model) first."
            )


def _switch(stock: Any, model: PreTrainedModel, experts_implementation: str | dict[str, str]) -> None:
    _refuse_leaving(model, experts_implementation)
    stock(model, experts_implementation)
    wanted = experts_implementation.values() if isinstance(experts_implementation, dict) else [experts_implementation]
    follow_in_peft(model)
    if "turnout" in wanted:
        note_routers(model)
    if set(wanted) == {"turnout"}:
        _warn_of_unhooked_experts(model)


def _warn_of_unhooked_experts(model: PreTrainedModel) -> None:
    found = [module for path, module in model.named_modules() if path.rpartition(".")[2] == "experts"]
    unhooked = [module for module in found if not any(is_runnable(part) for part in module.modules())]
    if not unhooked:
        return
    if unhooked == found:
        report_implementation(model.config, "eager")
    warnings.warn(
        f"Turnout does not run the experts of {model.config.model_type!r}: {type(unhooked[0]).__name__} does not use "
        "transformers' experts hook, so the model's own code runs.",
        stacklevel=1,  # one place, so that the parts of a model do not each repeat it
    )
