"""The fields of a `Weight` and of `Experts`, for modules, which read their parameters anew on every call.

Building the records would take the host longer than the launches do. A call may hold these in their place, and then
they are built, and so checked, only when no launch script knows their outline yet.
"""

from typing import Any, NamedTuple

import torch

from .activations import Activation
from .formats.parts import Block
from .weights import Experts, Lora, Placement, Weight


class UncheckedWeight(NamedTuple):
    data: Any
    format: str
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    block: Block | None = None
    lora: Lora | None = None

    def build(self) -> Weight:
        return Weight(**{name: getattr(self, name) for name in self._fields})


class UncheckedExperts(NamedTuple):
    projections: tuple[UncheckedWeight, ...]  # one or two, and then down
    activation: Activation
    layout: str
    weight_on: str | None = None
    rounding: str | None = None
    placement: Placement | None = None
    shared: "UncheckedExperts | None" = None

    def build(self) -> Experts:
        *first, down = [each.build() for each in self.projections]
        return Experts(
            first[0] if len(first) == 1 else (first[0], first[1]),
            down,
            activation=self.activation,
            layout=self.layout,
            weight_on=self.weight_on,
            rounding=self.rounding,
            placement=self.placement,
            shared=None if self.shared is None else self.shared.build(),
        )
