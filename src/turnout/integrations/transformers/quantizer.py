"""What our quantizers share: they load a checkpoint's experts into frozen `ExpertsModule`s."""

from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer

from ...nn import ExpertsModule
from .dequantizing import dequantize_experts
from .preparing import prepare_experts


class ExpertsQuantizer(HfQuantizer):
    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        for module in model.modules():
            if isinstance(module, ExpertsModule):
                module.requires_grad_(False)
        prepare_experts(model)
        return model

    def dequantize(self, model: PreTrainedModel, dtype: Any = None) -> PreTrainedModel:
        dequantize_experts(model, dtype=dtype)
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
