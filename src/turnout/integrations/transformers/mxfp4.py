"""Loads gpt-oss's MXFP4 checkpoints, whose stock modules have no experts hook, and keeps them at 4 bits."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.quantizers_utils import should_convert_module

from ...convert.quantization import quantize
from ...nn import ExpertsModule
from .experts import read_experts
from .quantizer import ExpertsQuantizer
from .replacing import replace_experts


class Mxfp4Quantizer(ExpertsQuantizer):
    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        found = {name: module for name, module in model.named_modules() if isinstance(module, GptOssExperts)}
        if not found:
            raise NotImplementedError(f"Turnout loads MXFP4 for 'gpt_oss', not for {model.config.model_type!r}")
        listed = self.quantization_config.modules_to_not_convert  # type: ignore[attr-defined]
        for name, module in found.items():
            if should_convert_module(name, listed):
                replace_experts(model, name, _empty_like(module))


def _empty_like(module: torch.nn.Module) -> ExpertsModule:
    dense = read_experts(module)  # on the meta device
    # Stock's MXFP4 class takes the limit from the config, though its dense one in 5.17 does not.
    activation = replace(dense.activation, limit=getattr(module.config, "swiglu_limit", 7.0))
    return ExpertsModule(replace(dense, activation=activation).map(lambda weight: quantize(weight, "mxfp4")))
