"""Shows `add_lora` the experts that go through transformers' hook."""

from typing import Any

import torch

from ...errors import bad_value
from ...nn.hosts import Host, Site
from .experts import is_hooked, projection_shapes
from .producers import ProducerQuantizer


class HookedExperts(Host):
    def site(self, module: Any) -> Site | None:
        return Site(module, projection_shapes(module), module.down_proj.device) if is_hooked(module) else None

    def check(self, module: torch.nn.Module) -> None:
        if is_hooked(module):
            _require_turnout(module)

    def adapted(self, model: torch.nn.Module, modules: list[torch.nn.Module]) -> None:
        for module in filter(is_hooked, modules):
            module.register_forward_pre_hook(_require_turnout)
        for module in model.modules():
            if isinstance(quantizer := getattr(module, "hf_quantizer", None), ProducerQuantizer):
                quantizer.has_adapter = True


def _require_turnout(module: Any, args: Any = None) -> None:
    """Any other implementation would run, and leave the adapter out."""
    if (implementation := module.config._experts_implementation) != "turnout":
        raise bad_value("experts_implementation", "'turnout', which alone applies this LoRA", repr(implementation))
