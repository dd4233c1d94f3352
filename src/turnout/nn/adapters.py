"""LoRA factors for the routed experts of a model, ours or a plugin's. They run beside the weights, never in them."""

import math

import torch

from ..errors import bad_value, check_int, check_type
from .experts import ExpertsModule, named_projections
from .hosts import HOSTS, Site

# Steps in a module's path that torch.compile, activation checkpointing and FSDP add.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DATA_PARALLEL = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel


class Factors(torch.nn.Module):
    """One projection's LoRA: `a` [E, rank, in] and `b` [E, out, rank], with b's rows in the checkpoint's order."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor, scale: float) -> None:
        super().__init__()
        self.a, self.b, self.scale = torch.nn.Parameter(a), torch.nn.Parameter(b), scale

    def extra_repr(self) -> str:
        return f"rank={self.a.shape[1]}, scale={self.scale}"


def add_lora(model: torch.nn.Module, rank: int, *, alpha: float | None = None, freeze: bool = True) -> None:
    """Adds fp32 LoRA factors to every projection of the routed experts in `model`. At first they change nothing.

    Args:
        model: anything that holds a `MoE` or an `ExpertsModule`, or a transformers model that runs on Turnout.
        alpha: the side path is scaled by `alpha / rank`; `rank` unless given.
        freeze: freezes all that the model had before. If false, only the experts' own weights are frozen.
    """
    check_int("rank", rank, 1)
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise bad_value("alpha", "a positive number", repr(alpha))

    def new(experts: int, outputs: int, inputs: int, device: torch.device) -> Factors:
        a = torch.empty(experts, rank, inputs, dtype=torch.float32, device=device).uniform_(-1, 1) * inputs**-0.5
        return Factors(a, a.new_zeros(experts, outputs, rank), alpha / rank)

    sites = find_sites(model)
    factors = {
        path: {name: new(*shape, site.device) for name, shape in site.shapes.items()} for path, site in sites.items()
    }
    attach(model, sites, factors, freeze)


def find_sites(model: torch.nn.Module) -> dict[str, Site]:
    """By their paths in the model, without what PyTorch and the hosts wrap around it and its parts."""
    check_type("model", model, torch.nn.Module)
    while hasattr(model, "_orig_mod") or isinstance(model, _DATA_PARALLEL):
        model = next(model.children())
    for host in HOSTS:
        model = host.unwrap(model)
    shared = {module.shared for module in model.modules() if isinstance(module, ExpertsModule)}
    sites = {}
    for wrapped_path, module in model.named_modules():
        path = ".".join(step for step in wrapped_path.split(".") if step not in _WRAPPERS)
        if isinstance(module, ExpertsModule) and module not in shared:
            weights = named_projections(module.as_experts())
            shapes = {name: weight.shape for name, weight in weights.items()}
            sites[path] = Site(module, shapes, weights["down_proj"].data.device)
        for host in HOSTS:
            if site := host.site(module):
                sites[path] = site
    if not sites:
        raise bad_value("model", "one with experts that Turnout runs", f"a {type(model).__name__} with none")
    return sites


def attach(
    model: torch.nn.Module, sites: dict[str, Site], factors: dict[str, dict[str, Factors]], freeze: bool
) -> None:
    for path in factors:
        module = sites[path].module
        if hasattr(module, "adapter"):
            raise bad_value("model", "one without LoRA on its experts", f"an adapter on {path!r}")
        if sites[path].device.type == "meta":
            raise bad_value("model", "one whose experts are in memory", f"{path!r} on the meta device, or offloaded")
        for host in HOSTS:
            host.check(module)
    if freeze:
        model.requires_grad_(False)
    for path, each in factors.items():
        module = sites[path].module.requires_grad_(False)
        module.adapter = torch.nn.ModuleDict(each)
    for host in HOSTS:
        host.adapted(model, [sites[path].module for path in factors])
