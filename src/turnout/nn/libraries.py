"""What LoRA and sharding ask of the libraries that a model comes from. The answers are in `turnout.integrations`."""

from typing import Any, NamedTuple

import torch

from ..weights import Lora

Loras = dict[str, Lora]  # by the projections' names


class Site(NamedTuple):
    """A module of routed experts."""

    module: Any
    shapes: dict[str, tuple[int, int, int]]  # each projection's experts, outputs and inputs, with down last
    device: torch.device
    is_quantized: bool
    is_input_major: bool  # in the model's dense form


class ModelLibrary:
    """Each method is offered every model or module, and leaves alone those of other libraries."""

    def unwrap(self, model: torch.nn.Module) -> torch.nn.Module:
        """The model at which an adapter's paths start."""
        return model

    def site(self, module: torch.nn.Module) -> Site | None:
        """The module as a site, if it holds routed experts that Turnout can run."""
        return None

    def pins(self, module: torch.nn.Module, name: str) -> bool:
        """Whether that parameter holds codes or scales."""
        return False

    def check(self, module: torch.nn.Module) -> None:
        """Raises if this site would leave an adapter out."""

    def held(self, model: torch.nn.Module) -> dict[torch.nn.Module, Loras]:
        """The factors that this library holds for the model's sites, by their modules."""
        return {}

    def take(self, model: torch.nn.Module, loras: dict[str, Loras], freeze: bool) -> bool:
        """Adds the factors, which come by their sites' paths, if this library manages the model's adapters."""
        return False

    def splits_layers(self, model: torch.nn.Module) -> bool:
        """Whether this library has several ranks compute each layer together, even if all hold the whole experts."""
        return False

    def can_shard(self, model: torch.nn.Module) -> bool:
        """Whether this library sharded the model, and `shard` can add to that."""
        return False

    def shard(self, model: torch.nn.Module, modules: list[torch.nn.Module]) -> None:
        """Shards the parameters that were added to those modules."""

    def adapted(self, model: torch.nn.Module, modules: list[torch.nn.Module]) -> None:
        """Follows up, once those modules of the model hold factors themselves."""


LIBRARIES: list[ModelLibrary] = []
