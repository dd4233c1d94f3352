"""What an engine's layer computes, in Turnout's terms."""

from dataclasses import dataclass

import torch

from ...activations import Activation
from ...routing import MAX_EXPERTS
from .plugin import NotCovered
from .storage import Storage


@dataclass(frozen=True)
class Recipe:
    gate_up: Storage
    down: Storage
    activation: Activation
    layout: str
    weight_on: str

    def __str__(self) -> str:
        return f"{self.down.format} weights"


def check_sizes(storage: Storage, experts: int, hidden: int, intermediate: int, dtype: torch.dtype) -> None:
    """The sizes are one rank's, without padding."""
    if experts > MAX_EXPERTS:
        raise NotCovered(f"it has {experts} experts, and Turnout takes {MAX_EXPERTS}")
    if dtype not in (torch.bfloat16, torch.float16):
        raise NotCovered(f"its activations are {dtype}")
    group = storage.block[1]
    if storage.can_be_prepared and group and (hidden % group or intermediate % group):
        raise NotCovered(f"its sizes on this rank, {hidden} and {intermediate}, cut its groups of {group}")
