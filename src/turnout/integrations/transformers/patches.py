"""Mistakes that transformers lets pass: asking in vain for Turnout, or for another implementation in its place."""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedModel

from ...nn import ExpertsModule
from ...nn.attachments import ROUTER
from ...nn.members import parameters_of
from ..huggingface import follow_in_peft, implementation_of
from .experts import is_hooked
from .replacement import TurnoutExperts, replacements


@cache
def watch_models() -> None:
    """transformers has no hook for when a model is built or switched, so those two methods are wrapped."""
    _follow("post_init", _check_new_model)
    _follow("set_experts_implementation", _check_switch, before=_refuse_leaving)


def _follow(name: str, check: Callable[..., None], before: Callable[..., None] | None = None) -> None:
    method = getattr(PreTrainedModel, name)

    @wraps(method)
    def checked(*args: Any, **options: Any) -> None:
        if before is not None:
            before(*args, **options)
        method(*args, **options)
        check(*args, **options)

    setattr(PreTrainedModel, name, checked)


def _check_new_model(model: PreTrainedModel) -> None:
    if implementation_of(model.config) == "turnout":
        note_routers(model)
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


def _check_switch(model: PreTrainedModel, experts_implementation: str | dict[str, str]) -> None:
    wanted = experts_implementation.values() if isinstance(experts_implementation, dict) else [experts_implementation]
    follow_in_peft(model)
    if "turnout" in wanted:
        note_routers(model)
    if set(wanted) == {"turnout"}:
        _warn_of_unhooked_experts(model)


def note_routers(model: PreTrainedModel) -> None:
    """Shows each module of experts the router beside it, so that it can tell if it has fewer experts than that."""
    for block in model.modules():
        parts = dict(block.named_children())
        experts, router = parts.get("experts"), parts.get("gate", parts.get("router"))
        if experts is not None and router is not None and (is_hooked(experts) or isinstance(experts, TurnoutExperts)):
            linears = [each for each in router.modules() if getattr(parameters_of(each).get("weight"), "ndim", 0) == 2]
            vars(experts)[ROUTER] = linears[-1] if linears else None


def _warn_of_unhooked_experts(model: PreTrainedModel) -> None:
    for path, module in model.named_modules():
        is_experts = path.rpartition(".")[2] == "experts"
        if is_experts and not any(is_hooked(part) or isinstance(part, ExpertsModule) for part in module.modules()):
            warnings.warn(
                f"Turnout does not run the experts of {model.config.model_type!r}: {type(module).__name__} does not "
                "use transformers' experts hook, so the model's own code runs.",
                stacklevel=1,  # one place, so that the parts of a model do not each repeat it
            )
            return
