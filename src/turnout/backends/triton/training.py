"""The steps of training and LoRA; see `Steps`."""

from .. import Matmul, Term
from ..common.activation_kernel import activate
from ..common.combine import combine_in_route_order as combine
from ..common.combine import sum_by_token
from ..common.routing_backward import route_gradient
from ..common.split import split
from .dgrad import multiply
from .layer import grouped_mm
from .wgrad import wgrad


def project(matmul: Matmul, terms: tuple[Term, ...]) -> None:
    assert matmul.plan is not None
    grouped_mm(matmul)
    if terms:
        multiply(terms, matmul.plan, matmul.out, True, matmul.gpu)
