"""LoRA factors for the routed experts of a model, ours or transformers'. They run beside the weights, never in them."""

import math
from typing import Any, NamedTuple

import torch

from ..errors import bad_value, check_int, check_type
from .experts import ExpertsModule, named_projections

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


class Site(NamedTuple):
    """A module of routed experts."""

    module: Any
    shapes: dict[str, tuple[int, int, int]]  # each projection's experts, outputs and inputs, with down last
    device: torch.device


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
    """By their paths in the model, without what PyTorch and PEFT wrap around it and its parts."""
    check_type("model", model, torch.nn.Module)
    while hasattr(model, "_orig_mod") or isinstance(model, _DATA_PARALLEL):
        model = next(model.children())
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    shared = {module.shared for module in model.modules() if isinstance(module, ExpertsModule)}
    sites = {}
    for wrapped_path, module in model.named_modules():
        path = ".".join(step for step in wrapped_path.split(".") if step not in _WRAPPERS)
        if isinstance(module, ExpertsModule) and module not in shared:
            weights = named_projections(module.as_experts())
            shapes = {name: weight.shape for name, weight in weights.items()}
            sites[path] = Site(module, shapes, weights["down_proj"].data.device)
        elif is_hooked(module):
            sites[path] = _hooked_site(module)
    if not sites:
        raise bad_value("model", "one with experts that Turnout runs", f"a {type(model).__name__} with none")
    return sites


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether these are experts that go through transformers' `experts_implementation`."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def _hooked_site(module: Any) -> Site:
    shapes = {}
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        data = getattr(module, name)
        experts, outputs, inputs = (data.mT if module.is_transposed else data).shape
        shapes[name] = experts, outputs, 2 * inputs if data.dtype == torch.int8 else inputs  # FP4 is two to a byte
    return Site(module, shapes, data.device)


def attach(
    model: torch.nn.Module, sites: dict[str, Site], factors: dict[str, dict[str, Factors]], freeze: bool
) -> None:
    for path in factors:
        module = sites[path].module
        if "adapter" in module._modules:
            raise bad_value("model", "one without LoRA on its experts", f"an adapter on {path!r}")
        if sites[path].device.type == "meta":
            raise bad_value("model", "one whose experts are in memory", f"{path!r} on the meta device, or offloaded")
        if is_hooked(module):
            _require_turnout(module)
    if freeze:
        model.requires_grad_(False)
    for path, each in factors.items():
        module = sites[path].module.requires_grad_(False)
        module.adapter = torch.nn.ModuleDict(each)
        if is_hooked(module):
            module.register_forward_pre_hook(_require_turnout)
    save_under_own_names(model)


def save_under_own_names(model: torch.nn.Module) -> None:
    """Stops `save_pretrained` from renaming keys to the original checkpoint's. `Trainer` resumes without renaming
    them back, and would leave out what we added."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["_weight_conversions"] = []


def _require_turnout(module: Any, args: Any = None) -> None:
    """Any other implementation would run, and leave the adapter out."""
    if (implementation := module.config._experts_implementation) != "turnout":
        raise bad_value("experts_implementation", "'turnout', which alone applies this LoRA", repr(implementation))
