"""PyTorch's `get_model_state_dict` and `set_model_state_dict`, with which `Trainer` saves and resumes under FSDP2.

They take a module's parameters for its state dict. Those of prepared experts have other shapes, and some other names.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

from .pinned import PinnedDtypes

_is_scattering = ContextVar("is_scattering", default=False)


def watch_state_dicts() -> None:
    from torch.distributed.checkpoint import state_dict as steps

    get, load, iterate = steps._get_model_state_dict, steps._load_model_state_dict, steps._iterate_valid_model_state

    @wraps(get)
    def get_state(model: torch.nn.Module, info: Any) -> Any:
        with ExitStack() as hooks:
            for module in _quantized(model).values() if info.ignore_frozen_params else ():
                hooks.enter_context(module.register_state_dict_post_hook(_show_parameters))
            return get(model, info)

    @wraps(load)
    def load_state(model: torch.nn.Module, state_dict: Any, info: Any) -> Any:
        token = _is_scattering.set(info.full_state_dict or info.broadcast_from_rank0)
        try:
            return load(model, state_dict, info)
        finally:
            _is_scattering.reset(token)

    @wraps(iterate)
    def iterate_state(model: torch.nn.Module, *args: Any) -> Iterator[tuple[str, Any]]:
        """Whole tensors are scattered into these, and then all of them are loaded."""
        state = dict(iterate(model, *args))
        for prefix, module in _quantized(model).items() if _is_scattering.get() else ():
            for name, _ in module.named_parameters(recurse=False):
                del state[prefix + name]
            state |= {prefix + name: tensor for name, tensor in module.state_dict().items() if "." not in name}
        return iter(state.items())

    steps._get_model_state_dict, steps._load_model_state_dict = get_state, load_state
    steps._iterate_valid_model_state = iterate_state


def _quantized(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By the prefixes of their keys."""
    return {
        f"{path}." if path else "": module
        for path, module in model.named_modules()
        if isinstance(module, PinnedDtypes) and any(module.pins(name) for name, _ in module.named_parameters())
    }


def _show_parameters(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """The frozen ones are then removed, by their own names."""
    buffers = dict(module.named_buffers(recurse=False))
    for name in [key.removeprefix(prefix) for key in state if key.startswith(prefix)]:
        if "." not in name and name not in buffers:
            del state[prefix + name]
    state.update({prefix + name: each.detach() for name, each in module.named_parameters(recurse=False)})
