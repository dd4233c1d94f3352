"""The steps of training and LoRA; see `Steps`. All but the large input gradients are the Triton backend's."""

import torch

from ...device import Gpu
from ...schedule import Plan
from ...weights import Weight
from .. import Matmul, Term
from ..triton import transposed
from ..triton.gradient_tiles import LOW_RANK
from ..triton.steps import activate, combine, route_gradient, split, sum_by_token, sum_outer_products  # noqa: F401
from . import tiled
from .limits import decline


def multiply(terms: tuple[Term, ...], plan: Plan, out: torch.Tensor, add: bool, gpu: Gpu | None) -> None:
    rows, weight = terms[0]
    is_dense = weight.format == "dense"
    matmul = Matmul(rows, None, Weight(weight.data.mT) if is_dense else weight, plan, None, None, out, gpu)
    has_a_loop = is_dense or rows.dtype == out.dtype == torch.bfloat16
    if add or min(weight.shape[1:]) <= LOW_RANK or not has_a_loop or decline(matmul):
        transposed.multiply(terms, plan, out, add, gpu)
        return
    tiled.grouped_mm(matmul, transposed=not is_dense)
    if len(terms) > 1:
        transposed.multiply(terms[1:], plan, out, True, gpu)
