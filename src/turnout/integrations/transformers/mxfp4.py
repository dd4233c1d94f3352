"""Loads gpt-oss's MXFP4 checkpoints, whose stock modules have no experts hook, and keeps them at 4 bits."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.quantizers_utils import should_convert_module

from ...convert.quantization import quantize
from .experts import STORAGES, read_experts
from .quantizer import ExpertsQuantizer
from .replacement import TurnoutExperts, replace_experts


class Mxfp4Quantizer(ExpertsQuantizer):
    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        found = {name: module for name, module in model.named_modules() if isinstance(module, GptOssExperts)}
        if not found:
            raise NotImplementedError(f"Turnout loads MXFP4 for 'gpt_oss', not for {model.config.model_type!r}")
        listed = self.quantization_config.modules_to_not_convert  # type: ignore[attr-defined]
        for name, module in found.items():
            if should_convert_module(name, listed):
                # Stock's MXFP4 class takes the limit from the config, though its dense one in 5.17 does not.
                module.limit = getattr(module.config, "swiglu_limit", 7.0)
                replace_experts(model, name, _empty_like(module))


def _empty_like(module: torch.nn.Module) -> TurnoutExperts:
    dense = read_experts(module)  # on the meta device
    return TurnoutExperts(dense.map(lambda weight: quantize(weight, STORAGES["fp4"].format)))
