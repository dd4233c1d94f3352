"""Turnout as an `experts_implementation` of transformers. Importing this changes nothing there; `register` does."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...errors import bad_value, check_type
from ...functional import apply_experts
from ...nn import ExpertsModule
from ...nn.distributed_patches import patch_distributed
from ...nn.experts import BlockOption, needs_rounding
from ...nn.libraries import LIBRARIES, Loras
from ...nn.members import tensor_of
from ...nn.missing_experts import check_routes
from ...routing import Routing
from ...tracing import refuse_jit_trace
from ..huggingface import follow_in_peft, register_with_peft
from .dequantizing import dequantize_experts
from .experts import is_hooked, is_runnable, read_experts, read_unchecked
from .loading import patch_loading
from .lora import HookedExperts
from .patches import patch_models
from .preparing import prepare_experts
from .replacement import TurnoutExperts, check_replaceable, replace_experts, report_turnout
from .routers import note_routers, watch_routers
from .saving import patch_saving
from .state_dict import patch_load_state_dict

__all__ = ["dequantize_experts", "quantize_experts", "register"]

LIBRARIES.append(HookedExperts())


def register() -> None:
    """Makes `experts_implementation="turnout"` a valid choice. Models that do not ask for it are not affected.

    A model that asks for it, but whose experts do not use transformers' hook, gives a warning.
    """
    ALL_EXPERTS_FUNCTIONS.register("turnout", _forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("turnout", _forward)
    patch_loading()
    patch_saving()
    patch_load_state_dict()
    patch_models()
    watch_routers()
    patch_distributed()
    register_with_peft()


def quantize_experts(
    model: PreTrainedModel, format: str, *, block: BlockOption = None, zero_point: bool = False
) -> None:
    """Replaces the model's routed experts, in place, with frozen ones, rounded as `turnout.quantize` does.

    Experts that are stored that way already keep their values. Those of a bf16 or fp16 model are prepared.
    The modules keep their hooks and attributes, and `save_pretrained` writes the result in a published layout.
    """
    check_type("model", model, PreTrainedModel)
    if getattr(model.config, "distributed_config", None) is not None:
        raise NotImplementedError("quantize_experts is not built for a model with a distributed_config")
    names = [name for name, module in model.named_modules() if is_runnable(module)]
    if not names:
        raise bad_value("model", "one with experts that use transformers' experts hook", type(model).__name__)
    changed = []
    for name in names:  # all are checked before the first is changed
        module = model.get_submodule(name)
        if hasattr(module, "adapter"):
            raise bad_value("model", "one without LoRA, which is added after quantising", f"an adapter on {name}")
        check_replaceable(name, module)
        if needs_rounding(_as_module(module).as_experts(), format, block, zero_point) or is_hooked(module):
            changed.append(name)
    register()
    for name in changed:
        module = model.get_submodule(name)
        rounded = _as_module(module).quantize(format, block=block, zero_point=zero_point)
        if rounded is not module:
            replace_experts(model, name, rounded)
    report_turnout(model)
    note_routers(model)
    prepare_experts(model)
    follow_in_peft(model)


def _as_module(module: torch.nn.Module) -> ExpertsModule:
    return module if isinstance(module, ExpertsModule) else TurnoutExperts(read_experts(module))


def _forward(
    module: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    loras: Loras | None = None,
) -> torch.Tensor:
    refuse_jit_trace()
    check_routes(module, tensor_of(module, "down_proj").shape[0], top_k_index, top_k_weights)
    experts: Any = read_unchecked(module, loras)
    return apply_experts(hidden_states, Routing(top_k_index, top_k_weights), experts, out_dtype=hidden_states.dtype)
