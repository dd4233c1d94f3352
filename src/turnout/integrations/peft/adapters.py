"""Makes the factors of `add_lora` and `load_lora` part of PEFT's adapter, so that a model has one holder of LoRA."""

import copy
import math
import re
import warnings
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import layer as stock
from peft.tuners.tuners_utils import BaseTunerLayer

from ...errors import bad_value
from ...nn.distributed import gathered
from ...nn.libraries import LIBRARIES, Loras, ModelLibrary
from ...nn.lora import find_sites, site_of
from ...nn.peft_format import target_of, to_matrices
from ...weights import Lora
from ..huggingface import runs_on_turnout
from .configs import check_installed, check_options
from .layer import ParamWrapper, active_lora


class PeftAdapters(ModelLibrary):
    def held(self, model: torch.nn.Module) -> dict[torch.nn.Module, Loras]:
        held: dict[torch.nn.Module, Loras] = {}
        for layer in experts_layers(model):
            if lora := active_lora(layer, gathered):
                held.setdefault(layer.get_base_layer(), {})[layer.parameter_name] = lora
        return held

    def take(self, model: torch.nn.Module, loras: dict[str, Loras], freeze: bool) -> bool:
        layers = tuner_layers(model)
        if not layers:
            return False
        active = layers[0].active_adapters
        if len(active) != 1 or not hasattr(model, "peft_config"):
            got = f"the active adapters {active}" if hasattr(model, "peft_config") else "a part of one"
            raise bad_value("model", "a whole PEFT model with one active adapter", got)
        if not self._holds_already(model, loras):
            check_adoptable(model.peft_config[active[0]])  # type: ignore[index]
            if freeze:
                model.requires_grad_(False)
            adopt(model, model.peft_config, active[0], loras)  # type: ignore[arg-type]
            shard_layers(model)
        return True

    def _holds_already(self, model: torch.nn.Module, loras: dict[str, Loras]) -> bool:
        """PEFT saves and loads the experts' factors too, so `load_lora` may come after it with the same ones."""
        wrapped = {layer.get_base_layer() for layer in experts_layers(model)}
        held, sites = self.held(model), find_sites(model)
        if not (taken := [path for path in loras if sites[path].module in wrapped]):
            return False
        for path, each in loras.items():
            if not all(_is_same(lora, held.get(sites[path].module, {}).get(name)) for name, lora in each.items()):
                raise bad_value("model", "one without LoRA on its experts", f"PEFT's on {taken[0]!r}")
        return True


def _is_same(lora: Lora, other: Lora | None) -> bool:
    if other is None or not math.isclose(lora.scale, other.scale):
        return False
    return torch.equal(lora.a, other.a.to(lora.a)) and torch.equal(lora.b, other.b.to(lora.b))


def tuner_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def experts_layers(model: torch.nn.Module) -> list[Any]:
    """Ours and PEFT's own, on the projections of experts that Turnout can run."""
    layers = (module for module in model.modules() if isinstance(module, stock.ParamWrapper))
    return [each for each in layers if (site := site_of(each.get_base_layer())) and each.parameter_name in site.shapes]


def replace_stock_layers(model: torch.nn.Module) -> None:
    """Ours hold just what PEFT's own do, so the parameters, and any optimiser, stay."""
    if any(map(runs_on_turnout, model.modules())):
        for layer in experts_layers(model):
            if type(layer) is stock.ParamWrapper and runs_on_turnout(layer.get_base_layer()):
                check_installed()
                layer.__class__ = ParamWrapper


def shard_layers(model: torch.nn.Module) -> None:
    layers = tuner_layers(model)
    inner = {layer.base_layer for layer in layers}
    for library in LIBRARIES:
        library.shard(model, [layer for layer in layers if layer not in inner])


def check_adoptable(config: Any) -> None:
    if not isinstance(config, LoraConfig) or config.peft_type != "LORA":
        raise bad_value("peft_config", "a LoraConfig, beside LoRA on the experts", f"a {type(config).__name__}")
    check_options(config, "lora_dropout")


def adopt(model: torch.nn.Module, configs: dict[str, Any], adapter: str, loras: dict[str, Loras]) -> None:
    """Adds a layer for each of the factors, and what it takes to load them again to the adapter's config."""
    config = configs[adapter] = copy.copy(configs[adapter])  # the user may give theirs to another model
    if config.lora_dropout:
        message = "lora_dropout stays on PEFT's other layers, but is saved as 0: beside experts, PEFT loads no other"
        warnings.warn(message, stacklevel=1)
        config.lora_dropout = 0.0
    ranks, alphas, targets = {}, {}, []
    others, sites = tuner_layers(model), find_sites(model)
    paths = {module: path for path, module in model.named_modules()}
    for path, each in loras.items():
        place = paths[sites[path].module]
        for name, lora in each.items():
            rank, target = lora.a.shape[1], target_of(path, name)
            alpha: Any = lora.scale * (rank**0.5 if config.use_rslora else rank)
            ranks[re.escape(target)], alphas[re.escape(target)] = rank, alpha
            targets.append(target)
            layer = ParamWrapper(model.get_submodule(place), adapter, name, config=config, r=rank, lora_alpha=alpha)
            for linear, matrix in zip((layer.lora_A, layer.lora_B), to_matrices(lora), strict=True):
                linear[adapter].weight = torch.nn.Parameter(matrix.detach().contiguous())
            layer.train(model.training)
            if others and others[0].disable_adapters:
                layer.enable_adapters(False)
            model.set_submodule(place, layer)
    config.target_parameters = [*(config.target_parameters or ()), *targets]
    config.rank_pattern = _ahead_of(config.rank_pattern, ranks)
    config.alpha_pattern = _ahead_of(config.alpha_pattern, alphas)


def _ahead_of(others: dict[str, Any], patterns: dict[str, Any]) -> dict[str, Any]:
    """The first pattern that matches counts. The last union keeps the order, and only restores the values."""
    return patterns | others | patterns
