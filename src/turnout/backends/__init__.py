"""What a backend is given and what it must do. Its arguments are checked already, and never hold zero tokens."""

from typing import NamedTuple, Protocol

import torch

from ..device import Gpu
from ..routing import Gating, Routing
from ..schedule import Plan
from ..weights import Experts, Weight


class Layer(NamedTuple):
    """One forward pass through routed experts. `experts.shared` is not run here: its result comes as `addend`."""

    x: torch.Tensor  # [T, H], any strides
    x_scale: torch.Tensor | None  # fp32 [T, ceil(H / 128)], any strides; given when x is FP8
    routing: Routing | Gating  # any strides; ids are int32, uint32 or int64
    experts: Experts
    out: torch.Tensor  # [T, H], any strides; every element is written
    gpu: Gpu | None  # None on a CPU
    precision: str = "fast"
    batch_invariant: bool = False
    status: torch.Tensor | None = None  # int32, one element. Strict mode: an invalid id sets it to 1, and gives NaN
    addend: torch.Tensor | None = None  # contiguous [T, H], added last, in fp32


class Matmul(NamedTuple):
    """One grouped matrix product: each row times its expert's weight, plus the bias, times the route's weight.

    With a plan, x holds a row per token or per route, and `out` is in route order. With `ends` in its place, rows
    are sorted already, in x and `out` alike. Rows that have no expert here are written as zeros.
    """

    x: torch.Tensor  # [T or T * K, in], any strides
    x_scale: torch.Tensor | None
    weight: Weight
    plan: Plan | None
    ends: torch.Tensor | None  # contiguous int32 [E]: one past each expert's last row
    route_weights: torch.Tensor | None  # contiguous [T * K]
    out: torch.Tensor  # contiguous [T * K, out]
    gpu: Gpu | None
    precision: str = "fast"
    status: torch.Tensor | None = None


class Backend(Protocol):
    """Each backend is a package with these functions."""

    def decline(self, work: Layer | Matmul) -> str | None:
        """Why this backend cannot do the work, or None if it can."""

    def forward(self, layer: Layer) -> None: ...

    def grouped_mm(self, matmul: Matmul) -> None: ...

    def scratch_bytes(self, layer: Layer) -> int:
        """At least what `forward` allocates."""
