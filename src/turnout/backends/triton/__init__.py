"""Plain Triton kernels, for SM80 and up."""

from ..common.logits import logits, project, projection_bytes
from ..common.replay import replay
from ..common.routing import route
from ..common.shared_routing import fill_shared_routing
from ..common.sorting import plan
from .convert import dequantize, quantize_into
from .layer import decline, forward, grouped_mm, scratch_bytes
