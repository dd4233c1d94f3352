"""Plain Triton kernels, for SM80 and up."""

from .passes import decline, forward, grouped_mm, scratch_bytes  # noqa: F401
from .replay import replay  # noqa: F401
from .routing import route  # noqa: F401
from .sorting import plan  # noqa: F401
