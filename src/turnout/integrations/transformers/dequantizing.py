"""Makes a model's quantised experts dense again."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from ...convert.quantization import dequantize
from ...errors import bad_value, check_choice, check_type
from ...formats import dense
from ...nn.lora import plain_path
from ...nn.names import TENSOR_NAMES, named_projections
from ...weights import Experts
from ..huggingface import follow_in_peft
from .experts import has_stock_codes, is_hooked, read_experts
from .replacement import TurnoutExperts, check_replaceable, empty_model, replace_experts


def dequantize_experts(model: PreTrainedModel, *, dtype: torch.dtype | None = None) -> None:
    """Gives the model its own dense experts modules again, in place, with the values that the quantised ones have.

    They are in `dtype`, or the model's. They can be trained, unless they have LoRA, which they keep.
    """
    check_type("model", model, PreTrainedModel)
    check_choice("dtype", dtype, (None, *dense.DTYPES))
    found = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, TurnoutExperts) or has_stock_codes(module)
    }
    if not found:
        raise bad_value("model", "one with quantised experts", f"a {type(model).__name__} with none")
    for path, module in found.items():
        check_replaceable(path, module)
    dtype, stock = dtype or model.dtype, empty_model(type(model), model.config)
    for path in list(found):
        old: Any = found.pop(path)
        if is_hooked(old):
            without_lora = read_experts(old).map(lambda weight: replace(weight, lora=None))
            replace_experts(model, path, TurnoutExperts(without_lora))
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


def _fill(module: Any, experts: Experts, dtype: torch.dtype) -> None:
    for name, weight in named_projections(experts).items():
        values = dequantize(weight, dtype=dtype).detach()
        setattr(module, name, torch.nn.Parameter(values.mT.contiguous() if module.is_transposed else values))
        if weight.bias is not None:
            setattr(module, f"{name}_bias", torch.nn.Parameter(weight.bias.detach().to(dtype)))
