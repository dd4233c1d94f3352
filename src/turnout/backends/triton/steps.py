"""The steps of training and LoRA; see `Steps`."""

from .activating import activate  # noqa: F401
from .combine import combine_in_route_order as combine  # noqa: F401
from .combine import sum_by_token  # noqa: F401
from .outer import sum_outer_products  # noqa: F401
from .rounding import split  # noqa: F401
from .route_gradient import route_gradient  # noqa: F401
from .transposed import multiply  # noqa: F401
