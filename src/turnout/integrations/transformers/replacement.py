"""The module that takes the place of a model's own experts when they are quantised."""

from typing import Any

import torch

from ...nn import ExpertsModule
from ...nn.hosts import Loras
from ...unchecked import UncheckedExperts
from .experts import refuse_hooks_on_activation


class TurnoutExperts(ExpertsModule):
    """It has the attributes of the module that it replaced, but its activation was fixed at that moment."""

    activation_names: tuple[str, ...] = ()  # of the attributes that the activation was read from

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.activation_names and (not hasattr(self, name) or value != getattr(self, name)):
            raise NotImplementedError(
                f"{name}: the activation of quantised experts is fixed. Change it before quantize_experts, or after "
                "dequantize_experts."
            )
        super().__setattr__(name, value)

    def _read(self, loras: Loras | None) -> UncheckedExperts:
        refuse_hooks_on_activation(self)
        return super()._read(loras)


def replacements(model: torch.nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if isinstance(module, TurnoutExperts)}
