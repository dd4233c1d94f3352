"""One projection, forwards and backwards, on rows in route order.

`PlannedOps` and `Projection` only allocate, view and launch, so that a whole stretch of their steps can be replayed.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from ..backends import Activating, ActivationGradients, Matmul, Steps, Term
from ..backends.torch.matmul import input_values
from ..device import Gpu
from ..dispatch.calls import LayerCall, MatmulCall, working_dtype
from ..dispatch.selection import GLUON, backend, best_present, choose, sorter
from ..schedule import Plan
from ..weights import Lora, Weight

Result = TypeVar("Result")

# Its keys are the tensors whose gradients are wanted, and which hash by identity.
Gradients = dict[torch.Tensor | None, torch.Tensor | None]


class Target(NamedTuple):
    """Where steps run."""

    backend: str | None
    gpu: Gpu | None

    @property
    def steps(self) -> Steps:
        name = self.backend or best_present(self.gpu)
        sorter(*self)  # raises if that backend cannot run here
        return import_module(".training", backend(name).__name__)  # type: ignore[return-value]

    def replay(self, function: Callable[..., Result], *args: Any) -> Result:
        return sorter(*self).replay(function, *args)


def working_input(call: LayerCall | MatmulCall) -> torch.Tensor:
    return call.x if call.x_scale is None else input_values(call.x, call.x_scale).to(working_dtype(call))


def padded_rank(lora: Lora) -> int:
    """Rows of any other width would be loaded a value at a time."""
    return -(-lora.a.shape[1] // 16) * 16


class PaddedLora(NamedTuple):
    """LoRA's factors as the products take them: in the rows' dtype, with the scale in `b`, and padded."""

    a: torch.Tensor
    b: torch.Tensor


def padded_lora(weight: Weight, dtype: torch.dtype) -> PaddedLora | None:
    if (lora := weight.lora) is None:
        return None
    a, b = lora.a.to(dtype), torch.mul(lora.b, lora.scale, out=torch.empty_like(lora.b, dtype=dtype))
    if padding := padded_rank(lora) - a.shape[1]:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    return PaddedLora(a, b)


class PlannedOps(NamedTuple):
    """A plan, and the products over it. Each gives zeros for a route that has no expert here."""

    plan: Plan
    target: Target

    def project(
        self, x: torch.Tensor, weight: Weight, dtype: torch.dtype, precision: str, exact_weights: bool, *terms: Term
    ) -> torch.Tensor:
        out = x.new_empty(self.plan.rows.numel(), weight.shape[1], dtype=dtype)
        matmul = Matmul(x, None, weight, self.plan, None, None, out, self.target.gpu, precision, None, exact_weights)
        # Two needs of training's own are beyond Gluon: exact weights, and the fp32 rows that guard against overflow.
        is_special = exact_weights or x.dtype == torch.float32 != weight.data.dtype
        wanted = None if self.target.backend in GLUON and is_special else self.target.backend
        Target(choose(matmul, wanted), self.target.gpu).steps.project(matmul, terms)
        return out

    def multiply(self, *terms: Term, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = terms[0].rows.new_empty(self.plan.rows.numel(), terms[0].weight.shape[2], dtype=dtype)
        self.target.steps.multiply(terms, self.plan, out, False, self.target.gpu)
        return out

    def multiply_into(self, out: torch.Tensor, *terms: Term) -> None:
        self.target.steps.multiply(terms, self.plan, out, True, self.target.gpu)

    def through_activation(self, terms: tuple[Term, ...], work: Activating, gradients: ActivationGradients) -> None:
        """The terms add up to the gradient of `work.out`."""
        steps = self.target.steps
        may_fuse = len(terms) == 1 and hasattr(steps, "multiply_and_activate")
        if not (may_fuse and steps.multiply_and_activate(terms[0], work, gradients, self.plan, self.target.gpu)):
            steps.activate(work, gradients._replace(out=self.multiply(*terms)), self.plan)

    def sum_by_token(self, parts: torch.Tensor) -> torch.Tensor:
        out = parts.new_empty(self.plan.rows.shape[0], parts.shape[1])
        self.target.steps.sum_by_token(parts, self.plan, out, self.target.gpu)
        return out

    def wgrad(
        self, left: torch.Tensor, right: torch.Tensor, like: torch.Tensor, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        out = torch.empty_like(like, dtype=dtype)
        self.target.steps.wgrad(left, right, self.plan, out, self.target.gpu)
        return out


def held(values: torch.Tensor, plan: Plan) -> torch.Tensor:
    """A value for each route, with 0 where its expert is not here."""
    return values.reshape(plan.rows.shape).where(plan.rows >= 0, 0)


class PerMatrix(NamedTuple):
    """Something for each of a projection's matrices: whether its gradient is wanted, or that gradient."""

    data: Any
    a: Any
    b: Any


def wanted_of(weight: Weight, found: Gradients) -> PerMatrix:
    data, lora = not weight.is_quantized and weight.data in found, weight.lora
    return PerMatrix(data, False, False) if lora is None else PerMatrix(data, lora.a in found, lora.b in found)


def note_gradients(weight: Weight, gradients: PerMatrix, found: Gradients) -> None:
    """Undoes `padded_lora`."""
    if gradients.data is not None:
        found[weight.data] = gradients.data
    if (lora := weight.lora) is not None and gradients.a is not None:
        found[lora.a] = gradients.a[:, : lora.a.shape[1]]
    if lora is not None and gradients.b is not None:
        found[lora.b] = gradients.b[..., : lora.b.shape[2]] * lora.scale


def note_bias_gradient(
    weight: Weight, routes: PlannedOps, upstream: torch.Tensor, found: Gradients, weights: torch.Tensor | None = None
) -> None:
    """`weights` [T, K] are those that multiplied the result."""
    if weight.bias is not None and weight.bias in found:
        column = upstream.new_ones(len(upstream), 1) if weights is None else weights.view(-1, 1).to(upstream.dtype)
        like = weight.bias[..., None]
        found[weight.bias] = routes.target.replay(PlannedOps.wgrad, routes, upstream, column, like)[..., 0]


class Projection(NamedTuple):
    """A weight with its bias and its LoRA. `low` stands for the input times LoRA's `a`, and is None without LoRA."""

    weight: Weight
    padded: PaddedLora | None
    routes: PlannedOps

    def forward(
        self, x: torch.Tensor, dtype: torch.dtype, precision: str = "high", exact_weights: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The result, and `low`."""
        if self.padded is None:
            return self.routes.project(x, self.weight, dtype, precision, exact_weights), None
        if dtype == x.dtype:
            lows: tuple[torch.Tensor, ...] = (self.shrink(x),)
        else:  # a wider result is wanted, so the narrow rows go on with their rounding error
            exact = self.shrink(x, torch.float32)
            lows = x.new_empty(exact.shape), x.new_empty(exact.shape)
            self.routes.target.steps.split(exact, *lows)
        terms = map(self.expansion, lows)
        return self.routes.project(x, self.weight, dtype, precision, exact_weights, *terms), lows[0]

    def shrink(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        assert self.padded is not None
        return self.routes.multiply(Term(x, Weight(self.padded.a.mT)), dtype=dtype)

    def expansion(self, low: torch.Tensor) -> Term:
        assert self.padded is not None
        return Term(low, Weight(self.padded.b.mT))

    def low_gradient(self, upstream: torch.Tensor) -> torch.Tensor | None:
        return None if self.padded is None else self.routes.multiply(Term(upstream, Weight(self.padded.b)))

    def terms(self, upstream: torch.Tensor, of_low: torch.Tensor | None) -> tuple[Term, ...]:
        """What adds up to the input's gradient: the weight's term, and LoRA's if there is one."""
        if self.padded is None or of_low is None:
            return (Term(upstream, self.weight),)
        return Term(upstream, self.weight), Term(of_low, Weight(self.padded.a))

    def gradients(self, wanted: PerMatrix, x: torch.Tensor, low: Any, upstream: torch.Tensor, of_low: Any) -> PerMatrix:
        """If route weights multiplied the result, they must be in `x` and `low` already."""
        wgrad, lora, padded = self.routes.wgrad, self.weight.lora, self.padded
        return PerMatrix(
            wgrad(upstream, x, self.weight.data) if wanted.data else None,
            wgrad(of_low, x, padded.a, lora.a.dtype) if lora and padded and wanted.a else None,
            wgrad(upstream, low, padded.b, lora.b.dtype) if lora and padded and wanted.b else None,
        )
