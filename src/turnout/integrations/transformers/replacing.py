"""Exchanges a model's own experts modules for `TurnoutExperts`, and back."""

import copy
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops

from ...convert.quantization import dequantize
from ...errors import bad_value, check_choice, check_type
from ...formats import dense
from ...nn import ExpertsModule
from ...nn.adapters import plain_path
from ...nn.holder import TENSOR_NAMES, named_projections, refuse_losing_changes
from ...nn.members import copy_members, share_hooks
from ...weights import Experts
from ..huggingface import follow_in_peft, report_implementation
from .activation_probe import activation_names
from .experts import is_hooked, is_quantized, read_experts
from .replacement import TurnoutExperts, replacements

_BOUND = ("_hf_hook", "_old_forward", "forward", "_compiled_call_impl")  # to the module that has them


def empty_model(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """The architecture as transformers builds it, on the meta device."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"  # any other may fetch kernels
    with torch.device("meta"), meta_device_safe_creation_ops():
        return model_class(config)


def check_replaceable(path: str, module: torch.nn.Module) -> None:
    if any(parameter.is_meta for parameter in module.parameters()):
        raise bad_value("model", "one whose experts are in memory", f"{path} on the meta device, or offloaded")
    if "forward" in vars(module) and "_hf_hook" not in vars(module):
        raise NotImplementedError(f"{path}: its forward was replaced, which would be lost. Use a hook instead.")
    refuse_losing_changes(module, f"{path}.")


def replace_experts(model: torch.nn.Module, path: str, new: Any) -> None:
    """Wherever the model has that module. `new` gets its hooks, attributes and all else that is not a weight."""
    old: Any = model.get_submodule(path)
    ours = new if isinstance(new, TurnoutExperts) else old
    own = {*vars(ExpertsModule(ours.on_meta())), *_BOUND, "activation_names"} - {"training", "num_experts"}
    vars(new).update({name: value for name, value in vars(old).items() if name not in own | TENSOR_NAMES})
    copy_members(old, new, without={*TENSOR_NAMES, "placement_map"})
    if new is ours:
        new.activation_names = activation_names(old)
    share_hooks(old, new)
    if "_hf_hook" in vars(old):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(new, old._hf_hook)
    for place in [place for place, module in model.named_modules(remove_duplicate=False) if module is old]:
        model.set_submodule(place, new)


def report_turnout(model: PreTrainedModel) -> None:
    """Says so in a config of the model's own, as `from_config` lets models share one."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)  # type: ignore[assignment]
    for module in model.modules():
        if isinstance(module, PreTrainedModel | TurnoutExperts) and replacements(module):
            report_implementation(module.config, "turnout")


def dequantize_experts(model: PreTrainedModel, *, dtype: torch.dtype | None = None) -> None:
    """Gives the model its own dense experts modules again, in place, with the values that the quantised ones have.

    They are in `dtype`, or the model's. They can be trained, unless they have LoRA, which they keep.
    """
    check_type("model", model, PreTrainedModel)
    check_choice("dtype", dtype, (None, *dense.DTYPES))
    found = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, TurnoutExperts) or (is_hooked(module) and is_quantized(module))
    }
    if not found:
        raise bad_value("model", "one with quantised experts", f"a {type(model).__name__} with none")
    for path, module in found.items():
        check_replaceable(path, module)
    dtype, stock = dtype or model.dtype, empty_model(type(model), model.config)
    for path in list(found):
        old: Any = found.pop(path)
        if is_hooked(old):
            replace_experts(model, path, TurnoutExperts(without_lora(read_experts(old))))
        held: Any = model.get_submodule(path)
        new: Any = stock.get_submodule(plain_path(path))
        is_transposed, experts = new.is_transposed, held.as_experts()
        _fill(new, experts, dtype)
        replace_experts(model, path, new)
        new.is_transposed = is_transposed
        if hasattr(new, "adapter") or hasattr(model, "peft_config"):
            for name in TENSOR_NAMES & dict(new.named_parameters()).keys():
                new.get_parameter(name).requires_grad_(False)
    quantizer: Any = getattr(model, "hf_quantizer", None)
    if type(quantizer).__module__.startswith(__package__):
        quantizer.remove_quantization_config(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("quantization_config", None)
                vars(module).pop("is_quantized", None)
                vars(module.config).pop("_is_quantized", None)
        vars(model).pop("_weight_conversions", None)  # so that it is saved under the architecture's usual names
    follow_in_peft(model)


def without_lora(experts: Experts) -> Experts:
    return experts.map(lambda weight: replace(weight, lora=None))


def _fill(module: Any, experts: Experts, dtype: torch.dtype) -> None:
    for name, weight in named_projections(experts).items():
        values = dequantize(weight, dtype=dtype).detach()
        setattr(module, name, torch.nn.Parameter(values.mT.contiguous() if module.is_transposed else values))
        if weight.bias is not None:
            setattr(module, f"{name}_bias", torch.nn.Parameter(weight.bias.detach().to(dtype)))
