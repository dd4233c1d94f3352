"""What LoRA asks of the library that a model comes from. The answers are in `turnout.integrations`."""

from typing import Any, NamedTuple

import torch


class Site(NamedTuple):
    """A module of routed experts."""

    module: Any
    shapes: dict[str, tuple[int, int, int]]  # each projection's experts, outputs and inputs, with down last
    device: torch.device


class Host:
    """Each method is offered every model or module, and leaves alone those of other libraries."""

    def unwrap(self, model: torch.nn.Module) -> torch.nn.Module:
        """The model at which an adapter's paths start."""
        return model

    def site(self, module: torch.nn.Module) -> Site | None:
        """The module as a site, if it holds routed experts that Turnout can run."""
        return None

    def check(self, module: torch.nn.Module) -> None:
        """Raises if this site would leave an adapter out."""

    def adapted(self, model: torch.nn.Module, modules: list[torch.nn.Module]) -> None:
        """Follows up, once those modules of the model have their adapters."""


HOSTS: list[Host] = []
