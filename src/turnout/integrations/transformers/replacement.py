"""The module that takes the place of a model's own experts when they are quantised, and the exchange itself."""

import copy
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import meta_device_safe_creation_ops

from ...errors import bad_value
from ...nn import ExpertsModule
from ...nn.attachments import refuse_losing_changes
from ...nn.libraries import Loras
from ...nn.members import copy_members, share_hooks
from ...nn.names import TENSOR_NAMES
from ...unchecked import UncheckedExperts
from ..huggingface import report_implementation
from .activation_probe import activation_names
from .experts import refuse_hooks_on_activation

_BOUND = ("_hf_hook", "_old_forward", "forward", "_compiled_call_impl")  # to the module that has them


class TurnoutExperts(ExpertsModule):
    """It has the attributes of the module that it replaced, but its activation was fixed at that moment."""

    activation_names: tuple[str, ...] = ()  # of the attributes that the activation was read from

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.activation_names and (not hasattr(self, name) or value != getattr(self, name)):
            raise NotImplementedError(
                f"{name}: the activation of quantised experts is fixed. Change it before quantize_experts, or after "
                "dequantize_experts."
            )
        super().__setattr__(name, value)

    def _read(self, loras: Loras | None) -> UncheckedExperts:
        refuse_hooks_on_activation(self)
        return super()._read(loras)


def replacements(model: torch.nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if isinstance(module, TurnoutExperts)}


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
