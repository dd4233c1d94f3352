"""Loads what compressed-tensors, ModelOpt, GPTQ, AWQ and AutoRound wrote. None of their packages is needed."""

from itertools import product
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter
from transformers.modeling_utils import load_state_dict
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.linears import split_linears
from ...checkpoints.quantization import ProducerConfig
from .experts import is_hooked
from .quantizer import ExpertsQuantizer
from .replacement import TurnoutExperts, replace_experts
from .translation import dense_state, find_experts


class TranslatedConfig(QuantizationConfigMixin):
    """Stands in for the producer's, which no longer describes the model's tensors."""

    # `save_pretrained` writes a true config. Saved any other way, this has no `quant_method`, and nothing loads it.
    _SAVED = "in_turnout_layout"

    def __init__(self, original: Any, dequantize: bool) -> None:
        self.quant_method: Any = "turnout"
        self.original, self.dequantize = original, dequantize

    def to_dict(self) -> dict[str, Any]:
        return {self._SAVED: True}

    @classmethod
    def was_saved_as(cls, fields: Any) -> bool:
        return isinstance(fields, dict) and cls._SAVED in fields


class ProducerQuantizer(ExpertsQuantizer):
    """Routed experts stay as they are stored, unless `dequantize`. Every other quantised layer is expanded."""

    quantization_config: TranslatedConfig

    def __init__(self, config: TranslatedConfig, producer: ProducerConfig, key_mapping: dict[str, str] | None) -> None:
        super().__init__(config)
        self._producer, self._key_mapping = producer, key_mapping
        self._conversions: list[WeightConverter] = []
        self._state_dict: dict[str, Any] | None = None

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if (files := kwargs["checkpoint_files"]) is None:
            raise NotImplementedError("state_dict: Turnout loads quantised experts from files only")
        with torch.device("cpu"):  # these map the files, and read nothing yet
            tensors = {key: tensor for file in files for key, tensor in load_state_dict(file).items()}
        linears, others = split_linears(tensors, self._producer)
        self._conversions = _stacking_conversions(model)
        self._state_dict = state_dict = dict[str, Any](others)
        if not self.quantization_config.dequantize:
            conversions = get_model_conversion_mapping(model, self._key_mapping, self)
            for path, experts in find_experts(model, linears, conversions).items():
                _replace_experts(model, path, experts.empty)
                state_dict |= {f"{path}.{name}": tensor for name, tensor in experts.state_dict().items()}
                for name in experts.linear_names():
                    del linears[name]
        for linear in linears.values():
            state_dict |= dense_state(linear)

    def get_weight_conversions(self) -> list[WeightConverter]:
        return self._conversions

    def take_state_dict(self) -> dict[str, Any] | None:
        """The checkpoint for the model as it now is, once. An adapter's files come this way later."""
        state_dict, self._state_dict = self._state_dict, None
        return state_dict


def _replace_experts(model: PreTrainedModel, path: str, experts: TurnoutExperts) -> None:
    replace_experts(model, path, experts)
    block = model.get_submodule(path.rpartition(".")[0])
    if not [*block.parameters(recurse=False), *block.buffers(recurse=False)]:
        vars(block)["_is_hf_initialized"] = True  # Qwen3-Omni initialises the dense experts from their block


def _stacking_conversions(model: PreTrainedModel) -> list[WeightConverter]:
    """Quantisers split into linear layers even those experts that the original checkpoint has stacked."""
    hooked: list[Any] = list(filter(is_hooked, model.modules()))
    kinds = {(each.has_gate, each.is_concatenated, each.is_transposed) for each in hooked}
    if len(kinds) != 1:
        return []
    ((has_gate, is_concatenated, is_transposed),) = kinds
    first = "gate_up_proj" if has_gate else "up_proj"
    sources = {first: ["gate_proj", "up_proj"] if has_gate and is_concatenated else [first], "down_proj": ["down_proj"]}
    conversions = []
    for (target, linears), leaf in product(sources.items(), ("weight", "bias") if hooked[0].has_bias else ("weight",)):
        steps: list[Any] = [MergeModulelist(dim=0)]
        steps += [Concatenate(dim=1)] * (len(linears) > 1) + [Transpose(1, 2)] * (is_transposed and leaf == "weight")  # type: ignore[operator]
        patterns = [rf"\.experts\.\d+\.{linear}\.{leaf}$" for linear in linears]
        conversions.append(WeightConverter(patterns, f".experts.{target}{'_bias' * (leaf == 'bias')}", steps))
    return conversions
