"""Products with one expert's weight at a time, so that no more than one is ever dequantised."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from ...formats.fp8_block import BLOCK
from ...schedule import INVALID, Plan
from ...weights import Weight
from .. import Matmul


class Linear(NamedTuple):
    """One expert's projection, in fp32."""

    matrix: torch.Tensor
    bias: torch.Tensor | None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        product = torch.mm(x, self.matrix.T, out=x.new_empty(len(x), len(self.matrix)))  # autocast leaves out= alone
        return product if self.bias is None else product + self.bias


def linear(weight: Weight, expert: int) -> Linear:
    return Linear(weight.decode(expert, torch.float32), None if weight.bias is None else weight.bias[expert])


def input_values(x: torch.Tensor, x_scale: torch.Tensor | None) -> torch.Tensor:
    return x.float() if x_scale is None else x.float() * x_scale.repeat_interleave(BLOCK[1], 1)[:, : x.shape[1]]


def busy_experts(offsets: list[int], routes: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert that has routes, and those routes."""
    for expert, (start, end) in enumerate(pairwise(offsets)):
        if start < end:
            yield expert, routes[start:end].long()


def flag_invalid(results: torch.Tensor, plan: Plan, status: torch.Tensor) -> None:
    """Strict mode. `results` has one row per route."""
    invalid = plan.rows.flatten() == INVALID
    results.masked_fill_(invalid[:, None], torch.nan)
    status.masked_fill_(invalid.any(), 1)


def grouped_mm(matmul: Matmul) -> None:
    x, plan, out = input_values(matmul.x, matmul.x_scale), matmul.plan, matmul.out
    if plan is None:
        assert matmul.ends is not None
        groups = busy_experts([0, *matmul.ends.clamp(min=0).tolist()], torch.arange(len(x), device=x.device))
    else:
        groups = busy_experts(plan.offsets.tolist(), plan.routes)

    out.zero_()
    for expert, routes in groups:
        result = linear(matmul.weight, expert)(x[routes // (len(out) // len(x))])
        if matmul.route_weights is not None:
            result *= matmul.route_weights[routes, None]
        out[routes] = result.to(out.dtype)
    if plan is not None and matmul.status is not None:
        flag_invalid(out, plan, matmul.status)
