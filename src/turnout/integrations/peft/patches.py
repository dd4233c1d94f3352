"""PEFT has no hook for a kind of layer that every config is to use, so a few of its steps are wrapped."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import peft
import torch
from peft import LoraModel, PeftConfig, PeftModel
from peft.config import PeftConfigMixin
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import hotswap

from ...errors import bad_value
from ...nn.distributed import guard_ddp_around, is_sharded, reshard
from ...nn.experts import loras_of
from ...nn.libraries import Site
from ...nn.lora import check_unsharded, find_sites, site_of
from ...nn.patching import patch
from ...nn.peft_format import is_targeted, target_of
from ...nn.state import without_prepared_weights
from ..huggingface import runs_on_turnout
from .adapters import adopt, check_adoptable, experts_layers, shard_layers
from .configs import adapted_by, check_options, check_stored, keep_stored
from .layer import ParamWrapper


def patch_peft() -> None:
    patch(BaseTuner, "inject_adapter", _inject_adapter)
    patch(BaseTuner, "_inject_parameters", _inject_parameters)
    patch(BaseTuner, "merge_adapter", _merge)
    patch(BaseTuner, "merge_and_unload", _merge)
    patch(PeftModel, "__init__", _check_new_model)
    patch(PeftModel, "save_pretrained", _save)
    patch(PeftModel, "load_adapter", _load)
    patch(PeftModel, "disable_adapter", _disable)
    patch(LoraModel, "_create_new_module", _create_layer)
    patch(PeftConfigMixin, "from_peft_type", _read_config)
    patch(PeftConfigMixin, "save_pretrained", _write_config)
    patch(hotswap, "check_hotswap_configs_compatible", _check_swap)


def _turnout_sites(model: torch.nn.Module) -> dict[str, Site]:
    if not any(map(runs_on_turnout, model.modules())):
        return {}
    return {path: site for path, site in find_sites(model).items() if runs_on_turnout(site.module)}


def _create_layer(stock: Any, lora_config: Any, adapter_name: str, target: Any, **options: Any) -> Any:
    base = target.get_base_layer() if hasattr(target, "get_base_layer") else target
    name = options.get("parameter_name")
    if name is not None and runs_on_turnout(base) and (site := site_of(base)) and name in site.shapes:
        return ParamWrapper(target, adapter_name, config=lora_config, **options)
    return stock(lora_config, adapter_name, target, **options)


def _inject_adapter(stock: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any) -> None:
    sites = _turnout_sites(model)
    if not sites:
        return stock(tuner, model, adapter_name, *args, **options)
    reshard(model)
    guard_ddp_around(model)
    own = {path: loras for path, site in sites.items() if (loras := loras_of(site.module))}
    if own:
        check_adoptable(tuner.peft_config[adapter_name])
        if any(is_sharded(lora.a) for loras in own.values() for lora in loras.values()):
            raise bad_value("model", "one that PEFT wraps before its LoRA is sharded", "sharded factors")
    with _projections_named(sites):
        stock(tuner, model, adapter_name, *args, **options)
    layers = [layer for layer in experts_layers(model) if adapter_name in layer.lora_A]
    for layer in layers:
        if layer.site.is_quantized and hasattr(model, "dtype"):  # as its other factors start
            layer.lora_A[adapter_name].to(model.dtype)
            layer.lora_B[adapter_name].to(model.dtype)
    if own:
        adopt(model, tuner.peft_config, adapter_name, own)
        for path in own:
            del sites[path].module.adapter
        tuner.set_adapter(tuner.active_adapters, inference_mode=tuner.peft_config[adapter_name].inference_mode)
    if layers:
        shard_layers(model)


@contextmanager
def _projections_named(sites: dict[str, Site]) -> Iterator[None]:
    """PEFT looks for parameters such as `down_proj`, which 4-bit experts hold under other names."""
    absent = [(site.module, name) for site in sites.values() for name in site.shapes if not hasattr(site.module, name)]
    for module, name in absent:
        module.register_parameter(name, torch.nn.Parameter(torch.empty(0), requires_grad=False))
    try:
        yield
    finally:
        for module, name in absent:
            delattr(module, name)


def _inject_parameters(stock: Any, tuner: Any, peft_config: Any, model: Any, *args: Any, **options: Any) -> Any:
    """By now PEFT has turned "all-linear" and the like into parameters, and has not yet changed the model."""
    for path, site in _turnout_sites(model).items():
        names = [name for name, _ in site.module.named_parameters() if not name.startswith("adapter.")]
        if targeted := [name for name in names if is_targeted(target_of(path, name), peft_config.target_parameters)]:
            _check_targets(path, site, targeted)
            check_options(peft_config)
            check_stored(peft_config, dict.fromkeys(site.shapes.keys() & targeted, site.is_input_major))
            check_unsharded(model, path, site)
    return stock(tuner, peft_config, model, *args, **options)


def _check_targets(path: str, site: Site, names: list[str]) -> None:
    if hasattr(site.module, "adapter"):
        raise bad_value("target_parameters", "none on experts that have LoRA from add_lora or load_lora", repr(path))
    for name in names:
        if name not in site.shapes and (site.is_quantized or "." in name):
            expected = " or ".join(target_of(path.rpartition(".")[2], each) for each in site.shapes)
            raise bad_value("target_parameters", f"{expected} of these experts", f"one for {target_of(path, name)}")


def _read_config(stock: Any, cls: type, **fields: Any) -> Any:
    config = stock(cls, **fields)
    keep_stored(config, fields)
    return config


def _write_config(stock: Any, config: Any, *args: Any, **options: Any) -> None:
    if adapted_by(config):  # PEFT would keep the version that it read, which may stand for another layout
        config.peft_version = peft.__version__
    stock(config, *args, **options)


def _check_swap(stock: Any, held: Any, incoming: Any) -> None:
    check_stored(incoming, adapted_by(held))
    stock(held, incoming)


def _merge(stock: Any, tuner: Any, *args: Any, **options: Any) -> Any:
    """Refuses before any layer is merged."""
    _refuse_strays(tuner)
    names = inspect.signature(stock).bind(tuner, *args, **options).arguments.get("adapter_names")
    for layer in tuner.modules():
        if isinstance(layer, ParamWrapper):
            layer.check_mergeable(names)
    return stock(tuner, *args, **options)


def _check_new_model(stock: Any, model: Any, *args: Any, **options: Any) -> None:
    stock(model, *args, **options)
    _refuse_strays(model)


def _save(stock: Any, model: Any, *args: Any, **options: Any) -> None:
    _refuse_strays(model)
    with without_prepared_weights():
        stock(model, *args, **options)


def _load(stock: Any, model: Any, model_id: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
    """For an adapter that the model has already, as when a run resumes, PEFT does not read the stored config."""
    if projections := adapted_by(model.peft_config.get(adapter_name)):
        stored = None
        with suppress(ValueError):  # the weights may come alone
            stored = PeftConfig.from_pretrained(model_id, **model._split_kwargs(options)[0])
        check_stored(stored, projections)
    with without_prepared_weights():
        return stock(model, model_id, adapter_name, *args, **options)


def _disable(stock: Any, model: Any) -> Any:
    _refuse_strays(model)
    return stock(model)


def _refuse_strays(model: torch.nn.Module) -> None:
    """Factors stay with the experts beside prompt tuning, or if `add_lora` was given only a part of the model."""
    for path, module in model.named_modules():
        if "adapter" in dict(module.named_children()) and site_of(module):
            raise ValueError(
                f"model: PEFT would leave out the LoRA on {path!r}. Use a LoraConfig, and give add_lora or load_lora "
                "the whole model."
            )
