"""LoRA factors for the routed experts of a model, ours or a plugin's. They run beside the weights, never in them.

A model has one holder for them. If PEFT manages its adapters, that is PEFT's layer, and otherwise the experts' module.
"""

import math

import torch

from ..errors import bad_value, check_int, check_type
from ..weights import Lora
from .distributed import draw_uniform, gathered, guard_ddp_around, is_distributed, reshard
from .experts import ExpertsModule, loras_of
from .libraries import LIBRARIES, Loras, Site
from .names import named_projections

# Steps in a module's path that torch.compile, activation checkpointing, FSDP and PEFT add.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer")
_DATA_PARALLEL = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel


class Factors(torch.nn.Module):
    """One projection's LoRA: `a` [E, rank, in] and `b` [E, out, rank], with b's rows in the checkpoint's order."""

    def __init__(self, lora: Lora) -> None:
        super().__init__()
        self.a, self.b, self.scale = torch.nn.Parameter(lora.a), torch.nn.Parameter(lora.b), lora.scale

    def reset_parameters(self) -> None:
        draw_uniform(self.a, self.a.shape[2] ** -0.5)
        torch.nn.init.zeros_(self.b)

    def extra_repr(self) -> str:
        return f"rank={self.a.shape[1]}, scale={self.scale}"


def add_lora(model: torch.nn.Module, rank: int, *, alpha: float | None = None, freeze: bool = True) -> None:
    """Adds fp32 LoRA factors to every projection of the routed experts in `model`. At first they change nothing.

    In a model that PEFT wraps, now or later, they become part of its active adapter.

    Args:
        model: anything that holds a `MoE` or an `ExpertsModule`, or a transformers model that runs on Turnout.
        alpha: the side path is scaled by `alpha / rank`; `rank` unless given.
        freeze: freezes all that the model had before. If false, only the routed experts' own weights are frozen.
    """
    check_int("rank", rank, 1)
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise bad_value("alpha", "a positive number", repr(alpha))

    def new(experts: int, outputs: int, inputs: int, device: torch.device) -> Lora:
        a = torch.empty(experts, rank, inputs, dtype=torch.float32, device=device).uniform_(-1, 1) * inputs**-0.5
        return Lora(a, a.new_zeros(experts, outputs, rank), alpha / rank)

    sites = require_sites(model)
    loras = {
        path: {name: new(*shape, site.device) for name, shape in site.shapes.items()} for path, site in sites.items()
    }
    attach(model, sites, loras, freeze)


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """Without what PyTorch and other libraries wrap around it."""
    check_type("model", model, torch.nn.Module)
    while hasattr(model, "_orig_mod") or isinstance(model, _DATA_PARALLEL):
        model = next(model.children())
    for library in LIBRARIES:
        model = library.unwrap(model)
    return model


def site_of(module: torch.nn.Module) -> Site | None:
    if not isinstance(module, ExpertsModule):
        return next(filter(None, (library.site(module) for library in LIBRARIES)), None)
    experts = module.on_meta()
    shapes = {name: weight.shape for name, weight in named_projections(experts).items()}
    is_input_major = getattr(module, "is_transposed", False) or experts.layout == "interleaved"  # as gpt-oss's are
    return Site(module, shapes, next(module.parameters()).device, experts.down.is_quantized, is_input_major)


def find_sites(model: torch.nn.Module) -> dict[str, Site]:
    """By their paths in the model, without what is wrapped around it and its parts."""
    model = unwrap(model)
    shared = {module.shared for module in model.modules() if isinstance(module, ExpertsModule)}
    return {
        plain_path(path): site
        for path, module in model.named_modules()
        if module not in shared and (site := site_of(module))
    }


def require_sites(model: torch.nn.Module) -> dict[str, Site]:
    if not (sites := find_sites(model)):
        raise bad_value("model", "one with experts that Turnout runs", f"a {type(unwrap(model)).__name__} with none")
    return sites


def plain_path(path: str) -> str:
    return ".".join(step for step in path.split(".") if step not in _WRAPPERS)


def held_loras(model: torch.nn.Module, sites: dict[str, Site]) -> dict[str, Loras]:
    """The factors that the sites have, whoever holds them. Every rank must call this, as it gathers them."""
    reshard(model)
    held = {module: loras for library in LIBRARIES for module, loras in library.held(unwrap(model)).items()}
    found = {path: held.get(site.module, {}) | loras_of(site.module) for path, site in sites.items()}
    return {
        path: {
            name: Lora(gathered(lora.a.detach()), gathered(lora.b.detach()), lora.scale)
            for name in sites[path].shapes
            if (lora := loras.get(name))
        }
        for path, loras in found.items()
        if loras
    }


def check_unsharded(model: torch.nn.Module, path: str, site: Site) -> None:
    inner = unwrap(model)
    distributed = is_distributed(model, site.module) or any(library.splits_layers(inner) for library in LIBRARIES)
    if distributed and not any(library.can_shard(inner) for library in LIBRARIES):
        raise NotImplementedError(
            f"model: {path!r} is distributed already, so new LoRA factors would differ between the ranks. "
            "Add or load LoRA before fully_shard or DistributedDataParallel. Tensor parallelism takes none."
        )


def attach(model: torch.nn.Module, sites: dict[str, Site], loras: dict[str, Loras], freeze: bool) -> None:
    for path in loras:
        module = sites[path].module
        if hasattr(module, "adapter"):
            raise bad_value("model", "one without LoRA on its experts", f"an adapter on {path!r}")
        if sites[path].device.type == "meta":
            raise bad_value("model", "one whose experts are in memory", f"{path!r} on the meta device, or offloaded")
        check_unsharded(model, path, sites[path])
        for library in LIBRARIES:
            library.check(module)
    reshard(model)
    guard_ddp_around(unwrap(model))
    if any(library.take(unwrap(model), loras, freeze) for library in LIBRARIES):
        return
    if freeze:
        model.requires_grad_(False)
    modules = [sites[path].module for path in loras]
    for module, each in zip(modules, loras.values(), strict=True):
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
        module.adapter = torch.nn.ModuleDict({name: Factors(lora) for name, lora in each.items()})
    for library in LIBRARIES:
        library.adapted(model, modules)
        library.shard(unwrap(model), modules)
