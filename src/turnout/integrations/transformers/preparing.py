"""Prepares a model's experts, and takes that back for those that accelerate offloads."""

from functools import cache
from typing import Any

import torch
from transformers.utils import is_accelerate_available

from ...nn import ExpertsModule
from ...nn.distributed import is_sharded
from ...nn.patching import patch


def prepare_experts(model: torch.nn.Module) -> None:
    if is_accelerate_available():
        _patch_offloading()
    if model.dtype not in (torch.bfloat16, torch.float16):  # prepared weights take no other x
        return
    for module in model.modules():
        if isinstance(module, ExpertsModule) and not any(
            each.is_meta or is_sharded(each) for each in module.parameters()
        ):
            module.prepare()


@cache
def _patch_offloading() -> None:
    from accelerate.hooks import AlignDevicesHook  # type: ignore[import-untyped]

    patch(AlignDevicesHook, "init_hook", _unprepare_first)


def _unprepare_first(stock: Any, hook: Any, module: torch.nn.Module) -> Any:
    """accelerate refills an offloaded module's parameters from its state dict, whose layout is never prepared."""
    if hook.offload:
        for each in module.modules() if hook.place_submodules else [module]:
            if isinstance(each, ExpertsModule):
                each.unprepare()
    return stock(hook, module)
