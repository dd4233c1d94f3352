"""Plain Triton kernels, for SM80 and up."""

from ..common.replay import replay
from ..common.routing import route
from ..common.sorting import plan
from .dequantize import dequantize
from .layer import decline, forward, grouped_mm, scratch_bytes
