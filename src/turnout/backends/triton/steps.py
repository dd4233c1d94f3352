"""The steps of training and LoRA; see `Steps`."""

from .. import Matmul, Term
from .activating import activate  # noqa: F401
from .combine import combine_in_route_order as combine  # noqa: F401
from .combine import sum_by_token  # noqa: F401
from .outer import sum_outer_products  # noqa: F401
from .passes import grouped_mm
from .rounding import split  # noqa: F401
from .route_gradient import route_gradient  # noqa: F401
from .transposed import multiply


def project(matmul: Matmul, terms: tuple[Term, ...]) -> None:
    assert matmul.plan is not None
    grouped_mm(matmul)
    if terms:
        multiply(terms, matmul.plan, matmul.out, True, matmul.gpu)
