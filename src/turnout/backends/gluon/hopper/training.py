"""The steps of training and LoRA; see `Steps`. All but the large products are the Triton backend's."""

import torch

from ....device import Gpu
from ....schedule import Plan
from ....weights import Weight
from ... import Activating, ActivationGradients, Matmul, Term
from ...triton import training as portable
from ...triton.tiles import LOW_RANK
from ...triton.training import activate, combine, route_gradient, split, sum_by_token
from ..inputs import is_aligned
from ..tiled.records import Backward
from . import decline, grouped_mm
from .dgrad import has_dgrad_loop
from .tiled.activation_gradient import add_up_shares, count_shares
from .wgrad import takes as takes_wgrad
from .wgrad import wgrad as hopper_wgrad


def project(matmul: Matmul, terms: tuple[Term, ...], transposed: bool = False) -> None:
    assert matmul.plan is not None
    fused = [_is_lora(term, matmul.out.shape[0]) for term in terms]
    grouped_mm(matmul, tuple(term for term, flag in zip(terms, fused, strict=True) if flag), transposed)
    if rest := tuple(term for term, flag in zip(terms, fused, strict=True) if not flag):
        portable.multiply(rest, matmul.plan, matmul.out, True, matmul.gpu)


def multiply(terms: tuple[Term, ...], plan: Plan, out: torch.Tensor, add: bool, gpu: Gpu | None) -> None:
    if add or (matmul := _as_matmul(terms[0], plan, out, gpu)) is None:
        portable.multiply(terms, plan, out, add, gpu)
    else:
        project(matmul, terms[1:], transposed=matmul.weight.is_quantized)


def multiply_and_activate(
    term: Term, work: Activating, gradients: ActivationGradients, plan: Plan, gpu: Gpu | None
) -> bool:
    (rows, weight), (routes, size) = term, work.out.shape
    columns = work.gate, work.up, gradients.gate, gradients.up
    if weight.is_quantized or work.up.dtype != rows.dtype:
        return False
    matmul = _as_matmul(term, plan, work.out, gpu)
    if matmul is None or not all(each is None or is_aligned(each) for each in columns):
        return False
    weights = None if work.weights is None else work.weights.view(-1)
    shares = rows.new_empty(count_shares(size), routes, dtype=torch.float32)
    backward = Backward(*columns[:2], work.up.stride(0), *columns[2:], gradients.up.stride(0), shares)
    grouped_mm(matmul._replace(route_weights=weights), back_through=work.activation, backward=backward)
    add_up_shares(shares, plan, gradients.weights)
    return True


def wgrad(left: torch.Tensor, right: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
    if out.stride(1) == 1:
        left, right, out = right, left, out.mT
    if gpu is not None and takes_wgrad(left, right, out):
        hopper_wgrad(left, right, plan, out, gpu)
    else:
        portable.wgrad(left, right, plan, out, gpu)


def _as_matmul(term: Term, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> Matmul | None:
    """For the tiled kernel, if that takes the term."""
    rows, weight = term
    is_dense = not weight.is_quantized
    matmul = Matmul(rows, None, Weight(weight.data.mT) if is_dense else weight, plan, None, None, out, gpu)
    has_a_loop = is_dense or (rows.dtype == out.dtype == torch.bfloat16 and has_dgrad_loop(weight))
    return None if min(weight.shape[1:]) <= LOW_RANK or not has_a_loop or decline(matmul) else matmul


def _is_lora(term: Term, routes: int) -> bool:
    (count, rank), is_dense = term.rows.shape, not term.weight.is_quantized
    return is_dense and count == routes and rank <= LOW_RANK and rank % 16 == 0 and term.rows.is_contiguous()
