"""Hands `from_pretrained` our quantizers, for the models that ask for Turnout and for no others.

transformers' own tables of quantizers would not do: they are consulted without regard to the experts' implementation,
and their config classes need the producers' packages. So three steps of loading are wrapped.
"""

import re
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationMethod

from ...checkpoints.export import ALL_BUT_EXPERTS
from ...checkpoints.files import MODELOPT_CONFIG
from ...checkpoints.quantization import read_quantization, with_method
from ...checkpoints.reading import naming, read_json
from ...nn.patching import patch
from ...nn.peft_format import load_lora
from ..huggingface import implementation_of
from .experts import is_hooked, is_split
from .mxfp4 import Mxfp4Quantizer
from .producers import ProducerQuantizer, TranslatedConfig
from .quantizer import ExpertsQuantizer
from .replacement import empty_model, replacements
from .saved_lora import FACTOR_KEY, find_factors

_OWN_LAYOUT = "turnout_quantized_experts"  # a field by which earlier releases marked what they saved
_PRODUCERS = ("auto-round", "awq", "compressed-tensors", "gptq", "modelopt")
_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")
_QUANTIZED_KEY = re.compile(r"\.experts\..*(scale|qweight)")


@dataclass
class _LoadingCall:
    """A call of `from_pretrained`."""

    model_class: type[PreTrainedModel]
    source: Any
    options: dict[str, Any]
    lora_folder: Path | None = None  # once the weights have shown that there is one

    def hub_options(self, config: PreTrainedConfig) -> dict[str, Any]:
        given = {name: self.options[name] for name in _HUB_OPTIONS if name in self.options}
        return given | {"_commit_hash": getattr(config, "_commit_hash", None)}


_request: ContextVar[_LoadingCall] = ContextVar("request")


@cache
def patch_loading() -> None:
    patch(PreTrainedModel, "from_pretrained", _note_request)
    patch(modeling_utils, "get_hf_quantizer", _choose_quantizer)
    patch(PreTrainedModel, "_load_pretrained_model", _load_weights)


def _note_request(stock: Any, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
    token = _request.set(request := _LoadingCall(cls, pretrained_model_name_or_path, options))
    try:
        result = stock(cls, pretrained_model_name_or_path, *args, **options)
    finally:
        _request.reset(token)
    if request.lora_folder is not None:
        load_lora(result[0] if options.get("output_loading_info") else result, request.lora_folder, freeze=False)
    return result


def _choose_quantizer(
    stock: Any, config: PreTrainedConfig, passed: Any, device_map: Any, *args: Any, **options: Any
) -> Any:
    request = _request.get(None)
    if quantizer := request and _our_quantizer(request, config, passed):
        return quantizer, config, device_map
    return stock(config, passed, device_map, *args, **options)


def _load_weights(
    stock: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **options: Any
) -> Any:
    quantizer = load_config.hf_quantizer
    translated = quantizer.take_state_dict() if isinstance(quantizer, ProducerQuantizer) else None
    if translated is not None:
        # Now an ordinary state dict. Told of a quantizer, transformers would skip some casts and all checks of
        # shapes, and told of the files, it would read offloaded weights straight from them.
        state_dict, checkpoint_files, load_config = translated, None, replace(load_config, hf_quantizer=None)
    if load_config.dtype_plan:  # it keeps in fp32 whatever has one of its words in its name, such as "scale"
        load_config = replace(load_config, dtype_plan=_pinned_dtypes(model) | load_config.dtype_plan)
    result = stock(model, state_dict, checkpoint_files, load_config, *args, **options)
    if load_config.hf_quantizer is None and _asks_for_turnout(model.config):
        _check_experts_loaded(result[0], is_translated=translated is not None, is_quantized=quantizer is not None)
    if _asks_for_turnout(model.config) and (request := _request.get(None)) and request.source is not None:
        unread = result[0].unexpected_keys
        if factors := set(filter(FACTOR_KEY.search, unread)):
            request.lora_folder = find_factors(request.source, request.hub_options(model.config))
            unread -= factors if request.lora_folder else set()
    return result


def _pinned_dtypes(model: PreTrainedModel) -> dict[str, Any]:
    return {
        f"^{path}.{name}$": tensor.dtype
        for path, module in replacements(model).items()
        for name, tensor in module.named_parameters()
        if module.pins(name)
    }


def _our_quantizer(request: _LoadingCall, config: PreTrainedConfig, passed: Any) -> ExpertsQuantizer | None:
    """`passed` is the argument `quantization_config`. With a quantizer of ours, the config is changed to suit."""
    text = config.get_text_config(decoder=True)
    if isinstance(translated := getattr(config, "quantization_config", None), TranslatedConfig):
        config.quantization_config = translated.original  # it is the config of a model that we loaded
    stored = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    if hasattr(config, _OWN_LAYOUT) or TranslatedConfig.was_saved_as(stored):
        raise NotImplementedError(
            f"{request.source}: its experts were saved in Turnout's own layout, which from_pretrained cannot read "
            "back. Make the model again from the original checkpoint; load_state_dict then takes these weights."
        )
    if not _asks_for_turnout(config):
        return None
    quantizer: ExpertsQuantizer | None
    if _fields(stored or passed).get("quant_method") == QuantizationMethod.MXFP4:
        quantizer = _mxfp4_quantizer(stored, passed)
    else:
        quantizer = _producer_quantizer(request, config, stored, passed)
    if quantizer is None:
        return None
    unbuilt = [name for name in ("use_kernels", "kernel_config") if request.options.get(name)]
    unbuilt += ["tensor, expert or pipeline parallelism"] * is_split(config)
    unbuilt += ["DeepSpeed ZeRO-3"] * (isinstance(quantizer, ProducerQuantizer) and is_deepspeed_zero3_enabled())
    if unbuilt:
        raise NotImplementedError(f"Turnout does not load quantised experts with {' or '.join(unbuilt)}")
    vars(text).pop("quantization_config", None)
    config.quantization_config = quantizer.quantization_config
    return quantizer


def _mxfp4_quantizer(stored: Any, passed: Any) -> Mxfp4Quantizer | None:
    if stored is None:
        raise NotImplementedError("Turnout does not quantise while loading: load, then call quantize_experts")
    merged: Any = AutoHfQuantizer.merge_quantization_configs(stored, passed)
    return None if merged.dequantize else Mxfp4Quantizer(merged)


def _producer_quantizer(
    request: _LoadingCall, config: PreTrainedConfig, stored: Any, passed: Any
) -> ProducerQuantizer | None:
    where, fields = Path(str(request.source), "config.json"), _fields(stored)
    if not fields and (path := _find_modelopt_config(request, config)):
        where, fields = path, read_json(path)
    elif not _is_for_us(fields):
        return None
    if not _has_hooked_experts(request.model_class, config):
        return None
    with naming(where):
        producer = read_quantization(fields)
    translated = TranslatedConfig(stored, _wants_dense(passed))
    return ProducerQuantizer(translated, producer, request.options.get("key_mapping"))


def _is_for_us(fields: dict[str, Any]) -> bool:
    """transformers keeps its own FP8 checkpoints, unless they leave its FP8 linear layers nothing to do."""
    method = with_method(fields).get("quant_method")
    return method in _PRODUCERS or (method == "fp8" and ALL_BUT_EXPERTS in (fields.get("modules_to_not_convert") or ()))


def _has_hooked_experts(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    """A model that Turnout will not run is left to transformers."""
    return any(map(is_hooked, empty_model(model_class, config).modules()))


def _find_modelopt_config(request: _LoadingCall, config: PreTrainedConfig) -> Path | None:
    """Older exports say nothing in config.json."""
    if request.source is None or Path(request.source).is_file():
        return None
    try:
        file = cached_file(request.source, MODELOPT_CONFIG, **request.hub_options(config))
    except OSError:  # should it exist after all, `_check_experts_loaded` raises
        return None
    return Path(file) if file else None


def _wants_dense(passed: Any) -> bool:
    """Every other option of loading concerns the producers' own layers, which are not used."""
    options = passed.get_loading_attributes() if hasattr(passed, "get_loading_attributes") else _fields(passed)
    if others := [name for name, value in options.items() if value and name != "dequantize"]:
        raise NotImplementedError(f"quantization_config: with Turnout, only dequantize applies, and not {others[0]}")
    return bool(options.get("dequantize"))


def _check_experts_loaded(loading_info: Any, is_translated: bool, is_quantized: bool) -> None:
    """transformers would only warn, and go on with random experts, or with codes for weights."""
    if is_translated and (missing := [key for key in loading_info.missing_keys if ".experts." in key]):
        raise ValueError(f"{min(missing)}: not in the checkpoint, in any layout that Turnout reads")
    if not is_quantized and (unread := [key for key in loading_info.unexpected_keys if _QUANTIZED_KEY.search(key)]):
        raise ValueError(f"{min(unread)}: the experts are quantised, but no known quantization_config says how")


def _asks_for_turnout(config: PreTrainedConfig) -> bool:
    return any(implementation_of(each) == "turnout" for each in (config, config.get_text_config(decoder=True)))


def _fields(quantization_config: Any) -> dict[str, Any]:
    return quantization_config.to_dict() if hasattr(quantization_config, "to_dict") else quantization_config or {}
