"""A module's own members by name, None included. The public iterators cost microseconds, on every call of a layer."""

import weakref
from collections.abc import Mapping

import torch


def parameters_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def buffers_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def children_of(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    return module._modules


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether something waits for this module to be called. Pruning does."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_hooks_after_loading(module: torch.nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def share_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """The very same tables, so that the handles which registered the hooks still remove them."""
    vars(target).update({name: vars(source)[name] for name in vars(torch.nn.Module()) if "hook" in name})
    for hook in target._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(target)  # type: ignore[attr-defined]
