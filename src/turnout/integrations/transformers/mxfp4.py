"""Loads gpt-oss's MXFP4 checkpoints, whose stock modules have no experts hook, and keeps them at 4 bits."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ...formats.mxfp4 import GROUP
from ...nn import ExpertsModule
from ...weights import Experts, Weight
from .experts import read_experts
from .preparing import prepare_experts


class Chooser(Mxfp4HfQuantizer):
    """Becomes our quantizer or the stock one. transformers builds it before it shows which experts were asked for."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        self._environment = args, kwargs

    def preprocess_model(self, model: PreTrainedModel, dtype: Any = None, **kwargs: Any) -> None:
        args, options = self._environment
        ours = model.config._experts_implementation == "turnout" and not self.quantization_config.dequantize
        self.__class__ = Quantizer if ours else Mxfp4HfQuantizer  # type: ignore[assignment]
        self.validate_environment(*args, **options)
        self.preprocess_model(model, dtype, **kwargs)


class Quantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        found = {name: module for name, module in model.named_modules() if isinstance(module, GptOssExperts)}
        if not found:
            raise NotImplementedError(f"Turnout loads MXFP4 for 'gpt_oss', not for {model.config.model_type!r}")
        if not self.pre_quantized:
            raise NotImplementedError("Turnout does not quantise while loading: load, then call quantize_experts")
        if kwargs.get("use_kernels") or getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError("Turnout's MXFP4 experts take neither use_kernels nor a distributed_config")
        listed = self.quantization_config.modules_to_not_convert  # type: ignore[attr-defined]
        for name, module in found.items():
            if should_convert_module(name, listed):
                dense = read_experts(module)
                assert isinstance(dense.gate_up, Weight)
                weights = _empty_like(dense.gate_up), _empty_like(dense.down)
                # Stock's MXFP4 class takes the limit from the config, though its dense one in 5.17 does not.
                activation = replace(dense.activation, limit=getattr(module.config, "swiglu_limit", 7.0))
                experts = Experts(*weights, activation=activation, layout=dense.layout)
                model.set_submodule(name, ExpertsModule(experts))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        for module in model.modules():
            if isinstance(module, ExpertsModule):
                module.requires_grad_(False)
        prepare_experts(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        return True  # without it, Trainer accepts only adapters that PEFT added

    @property
    def is_compileable(self) -> bool:
        return True


def _empty_like(dense: Weight) -> Weight:
    experts, outputs, inputs = dense.shape
    codes, scale = (dense.data.new_empty(experts, outputs, inputs // n, dtype=torch.uint8) for n in (2, GROUP))
    return Weight(codes, "mxfp4", scale=scale, bias=dense.bias)
