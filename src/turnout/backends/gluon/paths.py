"""A layer is streamed if it has few tokens and that should be faster. Otherwise it goes to a backend's tiled kernel.

The estimates are in microseconds, without what both paths pay. They are fitted to random layers on an H100, where the
two are close, and `benchmarks/paths.py` checks them.
"""

from math import ceil

from ...formats.strips import STRIP
from .. import Layer
from ..common.numerics import wide_dtype
from . import streamed, tiled
from .formats import codec_of
from .fragments import ITEM_K
from .tiled import TiledKernel

_BYTES_PER_MICROSECOND = 24e3  # of a multiprocessor, while all read memory
_DEPTH, _TILE_ROWS = ITEM_K.value, 256
_ITEM_MICROSECONDS = {16: 0.264, 8: 0.162, 4: 0.093}  # by the weights' bits: a multiprocessor's, for gate and up
_SORT_AND_COMBINE = 5.2


def forward(kernel: TiledKernel, layer: Layer) -> None:
    if is_streamed(kernel, layer):
        streamed.forward(layer)
    else:
        tiled.forward(kernel, layer)


def takes_shared(kernel: TiledKernel, layer: Layer) -> str | None:
    return streamed.takes_shared(layer) if is_streamed(kernel, layer) else tiled.takes_shared(kernel, layer)


def scratch_bytes(kernel: TiledKernel, layer: Layer) -> int:
    return streamed.scratch_bytes(layer) if is_streamed(kernel, layer) else tiled.scratch_bytes(kernel, layer)


def is_streamed(kernel: TiledKernel, layer: Layer) -> bool:
    """If so, then with fewer tokens too, so that scratch never grows as a batch is cut."""
    if not streamed.takes(layer):
        return False
    return all(_streams_faster(kernel, layer, tokens) for tokens in range(2, int(layer.x.shape[0]) + 1))


def _streams_faster(kernel: TiledKernel, layer: Layer, tokens: int) -> bool:
    """Streaming is bound by memory or by instructions. Tiles are bound by memory, or by their steps if they are few."""
    assert layer.gpu is not None
    down, multiprocessors = layer.experts.down, layer.gpu.multiprocessors
    (_, hidden, intermediate), codec = down.shape, codec_of(down, wide_dtype(layer))
    experts = streamed.expected_experts(layer, tokens)
    bits = 4 if codec.lines else 8 * down.data.itemsize
    weight_bytes = 3 * experts * hidden * intermediate * (bits + codec.lines / 8) / 8
    reading = weight_bytes / multiprocessors / _BYTES_PER_MICROSECOND

    up_items = experts * intermediate / STRIP / multiprocessors * hidden / _DEPTH
    down_items = streamed.down_programs_each(layer) * experts * ceil(intermediate / _DEPTH)
    streaming = _slower(reading, _ITEM_MICROSECONDS[bits] * (up_items + 0.47 * down_items))

    per_input = kernel.STEP_MICROSECONDS[bits] / _DEPTH
    waves = ceil(experts * ceil(2 * intermediate / _TILE_ROWS) / multiprocessors)
    last_tile = 0.74 * per_input * intermediate
    return streaming <= _SORT_AND_COMBINE + _slower(reading + last_tile, per_input * (waves * hidden + intermediate))


def _slower(first: float, second: float) -> float:
    """A smooth maximum: two limits that are nearly reached each cost some time."""
    return (first**6 + second**6) ** (1 / 6)
