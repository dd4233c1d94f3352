"""A module's own members by name, None included, and hooks. The public iterators cost microseconds a call."""

import weakref
from collections.abc import Container, Mapping
from typing import Any

import torch


def parameters_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def buffers_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def children_of(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    return module._modules


def tensor_of(module: torch.nn.Module, name: str) -> Any:
    """`getattr`, but quick for a parameter. FSDP1, pruning and parametrisations put an attribute in its place."""
    tensor = module._parameters.get(name)
    return getattr(module, name) if tensor is None else tensor


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether something waits for this module to be called. Pruning does."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def call_hooks_of(module: torch.nn.Module) -> list[Any]:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def has_hooks_after_loading(module: torch.nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def copy_members(source: torch.nn.Module, target: torch.nn.Module, without: Container[str]) -> None:
    """Gives `target` the same parameters, buffers and children."""
    for table in ("_parameters", "_buffers", "_modules"):
        vars(target)[table].update({name: each for name, each in vars(source)[table].items() if name not in without})
    target._non_persistent_buffers_set |= source._non_persistent_buffers_set


def share_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """The very same tables, so that the handles which registered the hooks still remove them."""
    vars(target).update({name: vars(source)[name] for name in vars(torch.nn.Module()) if "hook" in name})
    for hook in target._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(target)  # type: ignore[attr-defined]
