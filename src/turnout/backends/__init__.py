"""What a backend is given and what it must do. Its arguments are checked already, and never hold zero tokens."""

from typing import Any, NamedTuple, Protocol

import torch

from ..activations import Activation
from ..device import Gpu
from ..routing import Gating, Routing
from ..schedule import Plan
from ..weights import Experts, Weight


class Layer(NamedTuple):
    """One forward pass through routed experts. The shared one's result comes as `addend`, unless it `runs_shared`."""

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
    kept: torch.Tensor | None = None  # contiguous [T * K, 2I]: gets each route's gate, if it has one, and then its up
    runs_shared: bool = False  # only for a backend that `takes_shared`
    shared_scale: torch.Tensor | None = None  # [T], any stride

    def shared_alone(self) -> "Layer":
        """With the shared expert in the place of the routed ones, to ask about it. The routing is still theirs."""
        assert self.experts.shared is not None
        return self._replace(experts=self.experts.shared)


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
    exact_weights: bool = False  # a backend that would round them to bf16 declines


class Term(NamedTuple):
    """Rows times their expert's weight as it stands, [out, in]: the transpose of what a `Matmul` does. No bias."""

    rows: torch.Tensor  # [T or T * K, out], any strides
    weight: Weight


class Activating(NamedTuple):
    """The step between the projections, on a row for each route. Tensors are [T * K, I] with any strides."""

    gate: torch.Tensor | None
    up: torch.Tensor
    activation: Activation
    weights: torch.Tensor | None  # contiguous [T, K], multiplies `out`
    out: torch.Tensor  # contiguous
    round_to_bf16: bool = False  # the gate and up first, as DeepSeek-V4 does


class ActivationGradients(NamedTuple):
    gate: torch.Tensor | None  # with the strides of `up`
    up: torch.Tensor
    weights: torch.Tensor  # contiguous fp32 [T, K]
    out: Any = None  # contiguous. It is given, and the others are written


class Numerics(NamedTuple):
    """What a backend rounds activations to. It depends on the call, and not on the weights' format alone."""

    x: torch.dtype  # as the first GEMM reads it
    intermediate: torch.dtype
    outputs: torch.dtype  # of each route
    scaled: str | None = None  # the intermediate, and x if it is rounded, have a scale for each "block" or "row"
    terms: int = 1  # how many FP8 numbers hold a value


class Backend(Protocol):
    """Each backend is a package with these functions."""

    def decline(self, work: Layer | Matmul) -> str | None:
        """Why this backend cannot do the work, or None if it can."""

    def defer(self, work: Layer | Matmul) -> str | None:
        """Why the next backend is faster at work that this one can do, or None. Only `ampere` has this function."""

    def forward(self, layer: Layer) -> None: ...

    def grouped_mm(self, matmul: Matmul) -> None: ...

    def scratch_bytes(self, layer: Layer) -> int:
        """At least what `forward` allocates."""

    def takes_shared(self, layer: Layer) -> str | None:
        """Whether it can run the shared expert "inside" the routed experts' kernels, or "beside" them.

        It has declined neither. With None, or without this function, the shared expert has a pass "before" theirs.
        """


class Steps(Protocol):
    """What training and LoRA need besides `grouped_mm`: each backend's `training` module.

    Rows are in route order. Those of a route that has no expert here are never read, and need not be written.
    """

    def project(self, matmul: Matmul, terms: tuple[Term, ...]) -> None:
        """`grouped_mm` with a plan, plus the terms. The backend has not declined it."""

    def multiply(self, terms: tuple[Term, ...], plan: Plan, out: torch.Tensor, add: bool, gpu: Gpu | None) -> None:
        """Writes or adds the sum of the terms to `out`, contiguous [T * K, in]. If it writes, other rows become 0."""

    def wgrad(self, left: torch.Tensor, right: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
        """Writes `out[e] = left.T @ right` over expert e's routes. Each has a row per token or per route."""

    def activate(self, work: Activating, gradients: ActivationGradients | None, plan: Plan) -> None:
        """The gradient of a route's weight is 0 if it has no expert here."""

    def multiply_and_activate(
        self, term: Term, work: Activating, gradients: ActivationGradients, plan: Plan, gpu: Gpu | None
    ) -> bool:
        """`activate` in the kernel that makes `gradients.out` from the term, if it can. Only `hopper` has this."""

    def combine(self, parts: torch.Tensor, plan: Plan, routing: Routing, layer: Layer) -> None:
        """Writes `layer.out` from the down projection's rows."""

    def sum_by_token(self, parts: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
        """Writes each token's sum over its routes, in slot order."""

    def split(self, exact: torch.Tensor, rounded: torch.Tensor, rest: torch.Tensor) -> None:
        """Writes fp32 values rounded, and what the rounding left. All three are contiguous."""

    def route_gradient(
        self, gating: Gating, upstream: torch.Tensor, out: torch.Tensor, scale_out: torch.Tensor | None
    ) -> None:
        """Writes the logits' gradient and each token's share of `expert_scale`'s, both contiguous [T, E].

        `gating.expert_ids` holds the choice that was made, as `route` gives it.
        """
