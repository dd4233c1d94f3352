"""One projection, forwards and backwards, on rows in route order."""

from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .. import dispatch
from ..backends import Term
from ..backends.torch.matmul import input_values
from ..calls import LayerCall, MatmulCall
from ..device import Gpu
from ..schedule import Plan
from ..selection import sorter
from ..weights import Lora, Weight

# Its keys are the tensors whose gradients are wanted, and which hash by identity.
Gradients = dict[torch.Tensor | None, torch.Tensor | None]


def run_step(backend: str | None, gpu: Gpu | None, name: str, *args: Any) -> None:
    """Runs one of `backends.Steps`. The Hopper backend has none of its own."""
    kernels = sorter(backend, gpu)
    step = getattr(import_module(".steps", kernels.__name__), name)
    if hasattr(kernels, "replay"):
        kernels.replay(step, *args)
    else:
        step(*args)


def working_dtype(call: LayerCall | MatmulCall) -> torch.dtype:
    """That of x, unless x is FP8."""
    if call.x_scale is None:
        return call.x.dtype
    weight = call.experts.down if isinstance(call, LayerCall) else call.weight
    return weight.data.dtype if weight.format == "dense" else torch.bfloat16


def working_input(call: LayerCall | MatmulCall) -> torch.Tensor:
    return call.x if call.x_scale is None else input_values(call.x, call.x_scale).to(working_dtype(call))


def padded_rank(lora: Lora) -> int:
    """Rows of any other width would be loaded a value at a time."""
    return -(-lora.a.shape[1] // 16) * 16


class Routes(NamedTuple):
    """A plan, and the products over it. Each gives zeros for a route that has no expert here."""

    plan: Plan
    backend: str | None
    gpu: Gpu | None

    def run(self, name: str, *args: Any) -> None:
        run_step(self.backend, self.gpu, name, *args)

    def held(self, values: torch.Tensor) -> torch.Tensor:
        """A value for each route, with 0 where its expert is not here."""
        return values.reshape(self.plan.rows.shape).where(self.plan.rows >= 0, 0)

    def grouped_mm(self, x: torch.Tensor, weight: Weight, dtype: torch.dtype, precision: str = "high") -> torch.Tensor:
        call = MatmulCall(x, None, weight, self.plan, None, None, None, dtype, precision, None, self.backend)
        return dispatch.grouped_mm(call, self.gpu)

    def multiply(self, *terms: Term, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = terms[0].rows.new_empty(self.plan.rows.numel(), terms[0].weight.shape[2], dtype=dtype)
        self.run("multiply", terms, self.plan, out, False, self.gpu)
        return out

    def input_gradient(self, *terms: Term) -> torch.Tensor:
        """A row for each route."""
        rows, weight = terms[0]
        if len(terms) > 1 or weight.format != "dense":
            return self.multiply(*terms)
        # Asking for the Hopper backend binds only the products that the forward pass has.
        routes = self._replace(backend=None) if self.backend == "hopper" else self
        return routes.grouped_mm(rows, Weight(weight.data.mT), rows.dtype, "fast")

    def sum_outer_products(
        self, left: torch.Tensor, right: torch.Tensor, like: torch.Tensor, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        out = torch.empty_like(like, dtype=dtype)
        self.run("sum_outer_products", left, right, self.plan, out, self.gpu)
        return out


class Projection:
    """A weight with its bias and its LoRA, for rows of one dtype."""

    low: torch.Tensor  # the input times LoRA's `a`, once it has been worked out or restored

    def __init__(self, weight: Weight, routes: Routes, dtype: torch.dtype) -> None:
        self.weight, self.routes, self.lora = weight, routes, weight.lora
        if self.lora is not None:
            self.a, self.b = self.lora.a.to(dtype), (self.lora.b * self.lora.scale).to(dtype)
            if padding := padded_rank(self.lora) - self.a.shape[1]:
                self.a, self.b = F.pad(self.a, (0, 0, 0, padding)), F.pad(self.b, (0, padding))

    def __call__(self, x: torch.Tensor, dtype: torch.dtype, precision: str = "high") -> torch.Tensor:
        out = self.routes.grouped_mm(x, self.weight, dtype, precision)
        if self.lora is not None and dtype == x.dtype:
            self.low = self.shrink(x)
            self.expand_into(out, self.low)
        elif self.lora is not None:  # a wider result is wanted, so the narrow rows go on with their rounding error
            exact = self.shrink(x, torch.float32)
            self.low = exact.to(x.dtype)
            self.expand_into(out, self.low, (exact - self.low).to(x.dtype))
        return out

    def shrink(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.routes.multiply(Term(x, Weight(self.a.mT)), dtype=dtype)

    def expand_into(self, out: torch.Tensor, *lows: torch.Tensor) -> None:
        terms = tuple(Term(low, Weight(self.b.mT)) for low in lows)
        self.routes.run("multiply", terms, self.routes.plan, out, True, self.routes.gpu)

    def terms(self, upstream: torch.Tensor) -> tuple[Term, ...]:
        """What adds up to the input's gradient: the weight's term, and LoRA's if there is one."""
        if self.lora is None:
            return (Term(upstream, self.weight),)
        return Term(upstream, self.weight), Term(self.routes.multiply(Term(upstream, Weight(self.b))), Weight(self.a))

    def find_gradients(
        self, x: torch.Tensor, terms: tuple[Term, ...], found: Gradients, weights: torch.Tensor | None = None
    ) -> None:
        """Those of the parameters. If `weights` [T, K] multiplied the result, they must be in `x` already."""
        weight, lora, upstream, outer = self.weight, self.lora, terms[0].rows, self.routes.sum_outer_products
        if weight.data in found and weight.format == "dense":
            found[weight.data] = outer(upstream, x, weight.data)
        if weight.bias is not None and weight.bias in found:
            column = x.new_ones(len(x), 1) if weights is None else weights.reshape(-1, 1).to(x.dtype)
            found[weight.bias] = outer(upstream, column, weight.bias[..., None])[..., 0]
        if lora is not None and lora.a in found:
            found[lora.a] = outer(terms[1].rows, x, self.a, lora.a.dtype)[:, : lora.a.shape[1]]
        if lora is not None and lora.b in found:
            low = self.low if weights is None else (self.low * weights.view(-1, 1)).to(x.dtype)
            found[lora.b] = outer(upstream, low, self.b, lora.b.dtype)[..., : lora.b.shape[2]] * lora.scale
