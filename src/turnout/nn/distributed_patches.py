"""Lets codes, scales and zero points pass through DDP, FSDP2 and distributed state dicts as they are.

None of them has an option for that. `get_model_state_dict` and `set_model_state_dict`, with which `Trainer` saves and
resumes under FSDP2, also take a module's parameters for its state dict. Prepared ones have other shapes and names.
"""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from ..errors import bad_value
from .distributed import is_sharded
from .libraries import LIBRARIES
from .patching import patch
from .pinned import PinnedDtypes

_FP8 = (torch.float8_e4m3fn, torch.float8_e8m0fnu)
_is_scattering = ContextVar("is_scattering", default=False)


@cache
def patch_distributed() -> None:
    """FSDP takes a second to import, so this waits until a model needs it."""
    if not dist.is_available():
        return
    from torch.distributed import utils
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    patch(utils, "_sync_params_and_buffers", _broadcast_as_bytes)
    patch(FSDPParam, "_init_sharded_param", _init_shard)
    patch(FSDPParam, "to_sharded_post_forward", _allowing_integers)
    patch(FSDPParam, "init_dtype_attrs", _keep_dtype)
    patch(state_dict, "_get_model_state_dict", _get_state)
    patch(state_dict, "_load_model_state_dict", _load_state)
    patch(state_dict, "_iterate_valid_model_state", _iterate_state)


def _broadcast_as_bytes(
    stock: Any, process_group: Any, module_states: list[torch.Tensor], *args: Any, **options: Any
) -> None:
    """DDP begins by broadcasting every parameter, and gloo takes FP8 only as bytes."""
    states = [each.view(torch.uint8) if each.dtype in _FP8 else each for each in module_states]
    stock(process_group, states, *args, **options)


def _init_shard(stock: Any, parameter: Any, whole: Any, *args: Any, **options: Any) -> None:
    """FSDP2 would take expert-parallel parameters for tensor-parallel ones, whose ranks have the same tokens."""
    if is_sharded(whole) and getattr(parameter._module_info.module, "is_parallel", False):
        raise bad_value("ignored_params", "what `shard_experts` returned", "a set without those parameters")
    _allowing_integers(stock, parameter, whole, *args, **options)


def _allowing_integers(stock: Any, parameter: Any, *args: Any, **options: Any) -> None:
    with _IntegersStayFrozen() if _is_pinned(parameter) else nullcontext():
        stock(parameter, *args, **options)


class _IntegersStayFrozen(TorchFunctionMode):
    """FSDP2 makes each shard a parameter that requires a gradient, and only then freezes it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


def _keep_dtype(stock: Any, parameter: Any, *args: Any, **options: Any) -> None:
    """A mixed-precision policy casts every parameter."""
    stock(parameter, *args, **options)
    if _is_pinned(parameter):
        parameter.param_dtype = None


def _is_pinned(parameter: Any) -> bool:
    module, name = parameter._module_info.module, parameter._module_info.param_name
    return module.pins(name) if isinstance(module, PinnedDtypes) else any(each.pins(module, name) for each in LIBRARIES)


def _get_state(stock: Any, model: torch.nn.Module, info: Any) -> Any:
    with ExitStack() as hooks:
        for module in _quantized(model).values() if info.ignore_frozen_params else ():
            hooks.enter_context(module.register_state_dict_post_hook(_show_parameters))
        return stock(model, info)


def _load_state(stock: Any, model: torch.nn.Module, state_dict: Any, info: Any) -> Any:
    token = _is_scattering.set(info.full_state_dict or info.broadcast_from_rank0)
    try:
        return stock(model, state_dict, info)
    finally:
        _is_scattering.reset(token)


def _iterate_state(stock: Any, model: torch.nn.Module, *args: Any) -> Iterator[tuple[str, Any]]:
    """Whole tensors are scattered into these, and then all of them are loaded."""
    state = dict(stock(model, *args))
    for prefix, module in _quantized(model).items() if _is_scattering.get() else ():
        for name, _ in module.named_parameters(recurse=False):
            del state[prefix + name]
        state |= {prefix + name: tensor for name, tensor in module.state_dict().items() if "." not in name}
    return iter(state.items())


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
