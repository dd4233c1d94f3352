"""`load_state_dict` for a model on Turnout. It takes what `save_pretrained` wrote, as `Trainer` needs to resume."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ...convert.prepare import unprepare
from ...convert.quantization import quantize_into
from ...nn import ExpertsModule
from ...nn.atomic_load import all_or_nothing, once_all_fits
from ...nn.distributed import gathered
from ...nn.names import named_projections
from ...nn.patching import patch
from ...nn.state_checks import find_values_problem, is_dense
from ..huggingface import runs_on_turnout
from .experts import has_stock_codes, is_runnable, read_experts
from .replacement import replacements
from .saving import State, as_new, plan_export


@cache
def patch_load_state_dict() -> None:
    patch(PreTrainedModel, "load_state_dict", _load)


def _load(stock: Any, model: PreTrainedModel, state_dict: Any, *args: Any, **options: Any) -> Any:
    experts = {path: each for path, each in model.named_modules() if is_runnable(each) and runs_on_turnout(each)}
    if not isinstance(state_dict, Mapping) or not experts:
        return stock(model, state_dict, *args, **options)
    state: Any = copy.copy(state_dict) if isinstance(state_dict, dict) else dict(state_dict)  # keeps its metadata
    holders = {path for path, _ in model.named_modules(remove_duplicate=False)}
    if any(key.rpartition(".")[0] not in holders for key in state):
        _read_published_experts(model, state)
        _rename(model, state)
    with all_or_nothing(model):
        for path, module in experts.items():
            if has_stock_codes(module):
                _round_for_stock_class(path, module, state)
        return stock(model, state, *args, **options)


def _read_published_experts(model: PreTrainedModel, state: State) -> None:
    """A layer that is only partly there is left for `load_state_dict` to report."""
    layers = {path: unprepare(module.on_meta()) for path, module in replacements(model).items()}
    if not layers:
        return
    is_modelopt = any(key.endswith(".weight_scale_2") for key in state)
    export, names = plan_export(as_new(model), layers, divides=not is_modelopt)
    for path, like in layers.items():
        if not export.has_stacks and state.keys() >= (keys := {*export.keys(names[path], like)}):
            held = ExpertsModule(export.read(names[path], like, state))
            for key in keys:
                del state[key]
            state |= {f"{path}.{name}": tensor for name, tensor in held.state_dict().items()}


def _rename(model: PreTrainedModel, state: State) -> None:
    """As `from_pretrained` does. What would not fit the model is left as it is."""
    conversions = getattr(model, "_weight_conversions", None) or []
    conversions = [*conversions, *get_model_conversion_mapping(model, add_legacy=False)]
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in reversed(converters) for pattern in each.source_patterns}
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    pending: dict[str, tuple[WeightConverter, list[str]]] = {}
    for key in sorted(state.keys() - own.keys(), key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters)
        if pattern is None and target in own and target not in state:
            state[target] = state.pop(key)
        elif pattern is not None and target not in state:
            if target not in pending:
                pending[target] = copy.deepcopy(by_pattern[pattern]), []
            pending[target][0].add_tensor(target, key, pattern, state[key])  # type: ignore[arg-type]
            pending[target][1].append(key)
    replaced = replacements(model)
    for target, (converter, keys) in pending.items():
        with suppress(RuntimeError, ValueError, AttributeError):
            made = converter.convert(target, model=model, config=model.config)
            made = {key: each[0] if isinstance(each, list) else each for key, each in made.items()}
            if all(
                key not in own or each.shape == own[key].shape or key.rpartition(".")[0] in replaced
                for key, each in made.items()
            ):
                for key in keys:
                    del state[key]
                state |= made


def _round_for_stock_class(path: str, module: Any, state: State) -> None:
    """transformers' own FP8 experts would cast dense values to codes, and keep their old scales."""
    for name in ("gate_up_proj", "up_proj", "down_proj"):
        key = f"{path}.{name}"
        if not is_dense(state.get(key)) or f"{key}_scale_inv" in state:
            continue
        held, scale = named_projections(read_experts(module))[name], getattr(module, f"{name}_scale_inv")
        if held.block is None or scale.dtype != torch.float32:
            raise NotImplementedError(
                f"{key}: call quantize_experts(model, {held.format!r}) before loading dense weights"
            )
        if problem := find_values_problem(state[key], held.shape, held.data):
            raise RuntimeError(f"{key}: {problem}")
        once_all_fits(partial(quantize_into, held, gathered(state[key].detach())))
        state |= {key: getattr(module, name), f"{key}_scale_inv": scale}  # PyTorch copies them onto themselves
