"""Hooks, pruning masks and parametrisations that a fused kernel or a conversion would pass over without a word."""

from typing import Any

import torch

from .members import call_hooks_of, children_of, has_call_hooks, parameters_of
from .names import TENSOR_NAMES


def refuse_hooks(module: torch.nn.Module, name: str, way_out: str) -> None:
    """For a module that is never called. DeepSpeed and accelerate hook every module, only to fetch its tensors."""
    is_replaced = "forward" in module.__dict__ and "_hf_hook" not in module.__dict__
    if is_replaced or (has_call_hooks(module) and not all(map(_is_deepspeeds, call_hooks_of(module)))):
        raise NotImplementedError(
            f"{name}: has a hook, a pruning mask or a forward of its own, but it is part of a fused kernel, and is "
            f"never called. {way_out}"
        )


def _is_deepspeeds(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("deepspeed.")


def is_watched(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    """Whether calling it may do more than the `forward` of that kind does."""
    return has_other_forward(module, kind) or has_call_hooks(module)


def has_other_forward(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    return type(module).forward is not kind.forward or "forward" in module.__dict__


def changed_names(module: torch.nn.Module) -> list[str]:
    """Of the experts' tensors that pruning, a parametrisation or the like computes from other parameters."""
    parametrized: Any = children_of(module).get("parametrizations") or ()
    others = [name for name in parameters_of(module) if name not in TENSOR_NAMES]
    computed = [name for name in vars(module) if any(other.startswith(f"{name}_") for other in others)]
    return [name for name in (*parametrized, *computed) if name in TENSOR_NAMES]


def refuse_losing_changes(module: torch.nn.Module, path: str = "") -> None:
    if changed := changed_names(module):
        raise NotImplementedError(
            f"{path}{changed[0]}: is pruned or parametrised, which would be lost. Make that permanent first, with "
            "prune.remove or parametrize.remove_parametrizations."
        )
