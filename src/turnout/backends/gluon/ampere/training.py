"""The steps of training and LoRA; see `Steps`. All but the forward product are the Triton backend's."""

from ... import Matmul, Term
from ...triton.training import activate, combine, multiply, route_gradient, split, sum_by_token, wgrad
from . import grouped_mm


def project(matmul: Matmul, terms: tuple[Term, ...]) -> None:
    assert matmul.plan is not None
    grouped_mm(matmul)
    if terms:
        multiply(terms, matmul.plan, matmul.out, True, matmul.gpu)
