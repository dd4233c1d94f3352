"""`save_pretrained` for a model whose experts are `ExpertsModule`s: it writes them in a published layout."""

import copy
import inspect
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...checkpoints.export import ExpertNames, Export, usual_linears
from ...checkpoints.linears import expanded
from ...checkpoints.quantization import read_quantization
from ...convert.prepare import unprepare
from ...nn import ExpertsModule
from ...nn.distributed import gathered, is_sharded
from ...nn.names import named_projections
from ...nn.patching import patch
from ...weights import Experts
from .experts import is_hooked, is_runnable
from .producers import TranslatedConfig
from .quantizer import ExpertsQuantizer
from .replacement import replacements
from .saved_lora import save_factors

State = dict[str, torch.Tensor]
_FIRST_LINEAR = re.compile(r"(.*)\.0\.(\w+)\.weight")
_ORDER = ("gate_proj", "w1", "gate_up_proj", "up_proj", "w3", "down_proj", "w2")


@cache
def patch_saving() -> None:
    patch(PreTrainedModel, "save_pretrained", _save)


def _save(stock: Any, model: PreTrainedModel, *args: Any, **options: Any) -> Any:
    if not any(map(is_runnable, model.modules())) or getattr(model, "_hf_peft_config_loaded", False):
        return stock(model, *args, **options)
    call = inspect.signature(stock).bind(model, *args, **options)
    call.apply_defaults()
    given = dict(call.arguments)
    if replacements(model):
        stand_in, state = _published(model, given["state_dict"], given["save_original_format"])
        call.arguments.update(self=stand_in, state_dict=state, save_original_format=False)
    save_factors(model, given["save_directory"], given["state_dict"], given["is_main_process"])
    return stock(*call.args, **call.kwargs)


def as_new(model: PreTrainedModel) -> Any:
    """A shallow copy that is saved under its architecture's usual names, however the model was loaded."""
    stand_in = copy.copy(model)
    for name in ("_weight_conversions", "hf_quantizer", "hf_device_map"):
        vars(stand_in).pop(name, None)
    stand_in.config = copy.deepcopy(model.config)
    return stand_in


def plan_export(
    stand_in: Any, layers: Mapping[str, Experts], divides: bool = True
) -> tuple[Export, dict[str, ExpertNames]]:
    """The layout for those experts, and their names in it, by their paths in the model."""
    names = {path: _names_of(stand_in, path, experts) for path, experts in layers.items()}
    linears = {
        f"{path}.weight": torch.empty(module.weight.shape, device="meta")
        for path, module in stand_in.named_modules()
        if isinstance(getattr(module, "weight", None), torch.Tensor) and module.weight.ndim == 2
    }
    dense = [key.removesuffix(".weight") for key in revert_weight_conversion(stand_in, linears)]
    dense += [path for path, module in stand_in.named_modules() if is_hooked(module)]
    model_type = stand_in.config.get_text_config(decoder=True).model_type
    return Export(model_type, {names[path]: experts for path, experts in layers.items()}, dense, divides), names


def _names_of(stand_in: Any, path: str, experts: Experts) -> ExpertNames:
    """Finds where transformers would save such experts, if they were dense."""
    stacks = {
        f"{path}.{name}": torch.empty(weight.shape, device="meta")
        for name, weight in named_projections(experts).items()
    }
    firsts = []
    with suppress(AttributeError):  # a rule that only transposes stacks looks for the dense parameter
        keys = revert_weight_conversion(stand_in, stacks)
        firsts = [found for key in keys if (found := _FIRST_LINEAR.fullmatch(key)) and found[2] in _ORDER]
    if firsts:
        return ExpertNames(firsts[0][1], tuple(sorted((found[2] for found in firsts), key=_ORDER.index)), False)
    (key,) = revert_weight_conversion(stand_in, {f"{path}.0": torch.empty(0)})
    return ExpertNames(key.removesuffix(".0"), usual_linears(experts), True)


def _published(model: PreTrainedModel, given: State | None, renames: bool) -> tuple[Any, State]:
    """What to save in the model's place, with the checkpoint's tensors."""
    stand_in, modules = as_new(model), replacements(model)
    state = dict(_state_on_cpu(model) if given is None else given)
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    state = remove_tied_weights_from_state_dict(state, model)
    state = {
        key: load_offloaded_parameter(model, key) if each.is_meta else gathered(each) for key, each in state.items()
    }
    others = _other_quantization(model)
    if others is not None and others.get("quant_method") != "fp8":
        stand_in.config.quantization_config = TranslatedConfig(others, False)
        _warn(
            f"No published layout holds Turnout's experts beside {others.get('quant_method')} layers. The weights "
            "are saved for load_state_dict, and from_pretrained refuses them."
        )
        return stand_in, state

    layers = {path: _take_experts(state, path, module) for path, module in modules.items()}
    export, names = plan_export(stand_in, layers)
    fields = export.config()
    if others is not None and list(others.get("weight_block_size") or ()) == fields.get("weight_block_size"):
        fields = others
    elif others is not None:
        state = expanded(state, read_quantization(others), model.dtype)
    text = stand_in.config.get_text_config(decoder=True)
    for config in (text, stand_in.config):
        vars(config).pop("quantization_config", None)
        vars(config).pop("expert_dtype", None)  # DeepSeek-V4's, which would contradict the new config
    stand_in.config.quantization_config = fields
    if export.caution:
        _warn(export.caution)
    state = revert_weight_conversion(stand_in, state) if renames else state
    for path in list(layers):
        state |= export.tensors(names[path], layers.pop(path))
    return stand_in, state


def _state_on_cpu(model: PreTrainedModel) -> State:
    """Prepared experts' tensors are copies, which may not all fit on the GPU beside them."""

    def move(module: ExpertsModule, state: State, prefix: str, metadata: Any) -> None:
        state.update({key: each.cpu() for key, each in state.items() if key.startswith(prefix) and each.is_cuda})

    with ExitStack() as hooks:
        for module in replacements(model).values():
            if not any(map(is_sharded, module.parameters())):
                hooks.enter_context(module.register_state_dict_post_hook(move))
        return model.state_dict()


def _take_experts(state: State, path: str, module: Any) -> Experts:
    """Out of the state dict, which may be the caller's own: a trainer passes one that it gathered from all ranks."""
    if not module.on_meta().down.is_quantized:
        raise ValueError(f"{path}: was made dense by itself. Call dequantize_experts(model), and then save the model.")
    held = ExpertsModule(unprepare(module.on_meta()))
    names = held.state_dict()
    if absent := [name for name in names if f"{path}.{name}" not in state]:
        raise ValueError(f"state_dict: has no {path}.{absent[0]}, without which these experts cannot be saved")
    held.load_state_dict({name: state.pop(f"{path}.{name}") for name in names}, assign=True)
    return held.as_experts()


def _other_quantization(model: PreTrainedModel) -> dict[str, Any] | None:
    """The config by which transformers keeps other layers quantised."""
    quantizer = getattr(model, "hf_quantizer", None)
    return (
        None
        if quantizer is None or isinstance(quantizer, ExpertsQuantizer)
        else quantizer.quantization_config.to_dict()
    )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
