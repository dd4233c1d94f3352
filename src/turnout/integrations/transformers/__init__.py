"""Turnout as an `experts_implementation` of transformers. Importing this changes nothing there; `register` does."""

from importlib.util import find_spec

import torch
from transformers import PreTrainedModel
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...errors import bad_value, check_type
from ...functional import apply_experts
from ...nn import ExpertsModule
from ...nn.distributed import spare_pinned_dtypes
from ...nn.experts import BlockOption, needs_rounding
from ...nn.hosts import HOSTS, Loras
from ...routing import Routing
from ...tracing import refuse_jit_trace
from ..huggingface import follow_in_peft, register_with_peft, save_under_own_names
from .experts import is_hooked, read_experts
from .fast_path import run_directly
from .loading import QUANTIZED, watch_loading
from .lora import HookedExperts
from .patches import watch_models
from .preparing import prepare_experts

__all__ = ["quantize_experts", "register"]

HOSTS.append(HookedExperts())


def register() -> None:
    """Makes `experts_implementation="turnout"` a valid choice. Models that do not ask for it are not affected.

    A model that asks for it, but whose experts do not use transformers' hook, gives a warning.
    """
    ALL_EXPERTS_FUNCTIONS.register("turnout", _forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("turnout", _forward)
    watch_loading()
    watch_models()
    spare_pinned_dtypes()
    if find_spec("peft"):
        register_with_peft()


def quantize_experts(
    model: PreTrainedModel, format: str, *, block: BlockOption = None, zero_point: bool = False
) -> None:
    """Replaces the model's routed experts, in place, with frozen ones, rounded as `turnout.quantize` does.

    Experts that are stored that way already keep their values. Those of a bf16 or fp16 model are prepared.
    `from_pretrained` refuses the result, once `register` has been called.
    """
    check_type("model", model, PreTrainedModel)
    if getattr(model.config, "distributed_config", None) is not None:
        raise NotImplementedError("quantize_experts is not built for a model with a distributed_config")
    names = [name for name, module in model.named_modules() if is_hooked(module) or isinstance(module, ExpertsModule)]
    if not names:
        raise bad_value("model", "one with experts that use transformers' experts hook", type(model).__name__)
    changed = []
    for name in names:  # all are checked before the first is changed
        module = model.get_submodule(name)
        if hasattr(module, "adapter"):
            raise bad_value("model", "one without LoRA, which is added after quantising", f"an adapter on {name}")
        if any(parameter.is_meta for parameter in module.parameters()):
            raise bad_value("model", "one whose experts are in memory", f"{name} on the meta device, or offloaded")
        if needs_rounding(_as_module(module).as_experts(), format, block, zero_point) or is_hooked(module):
            changed.append(name)
    for name in changed:
        module = _as_module(model.get_submodule(name))
        model.set_submodule(name, module.quantize(format, block=block, zero_point=zero_point))
        setattr(model.config, QUANTIZED, format)
    prepare_experts(model)
    save_under_own_names(model)
    follow_in_peft(model)


def _as_module(module: torch.nn.Module) -> ExpertsModule:
    return module if isinstance(module, ExpertsModule) else ExpertsModule(read_experts(module))


def _forward(
    module: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    loras: Loras | None = None,
) -> torch.Tensor:
    if not loras and (out := run_directly(module, hidden_states, top_k_index, top_k_weights)) is not None:
        return out
    refuse_jit_trace()
    routing = Routing(top_k_index, top_k_weights)
    return apply_experts(hidden_states, routing, read_experts(module, loras), out_dtype=hidden_states.dtype)
