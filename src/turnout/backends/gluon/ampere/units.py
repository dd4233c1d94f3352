"""Scales that multiply each item's product. A second set of sums would not fit in registers, so the one set is kept in
units of the scale in hand, and converted when that changes.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..formats.strips import mantissas
from ..fragments import STRIP, per_item, sums_layout

_LEAST = gl.constexpr(2.0**-40)  # of a row's largest scale. In a smaller unit its sums could overflow


class Unit(NamedTuple):
    """Each has a value for each weight row."""

    size: Any
    largest: Any  # so far
    change: Any  # from the unit before


@gluon.jit
def first_unit(sums: gl.tensor) -> Unit:
    zeros = gl.full([sums.shape[0]], 0, gl.float32, gl.SliceLayout(1, sums.type.layout))
    return Unit(zeros, zeros, zeros)


@gluon.jit
def next_unit(old: Unit, item: gl.tuple, CODEC: gl.constexpr) -> Unit:
    STRIPS: gl.constexpr = item[2].shape[0]
    if CODEC.split_scales:
        size = mantissas(item[2], CODEC)
    else:
        size = per_item(item[2], sums_layout(gl.num_warps())).broadcast_to(STRIPS, STRIP, 1)
    size = gl.convert_layout(size.reshape(STRIPS * STRIP), old.size.type.layout, assert_trivial=True)
    largest, divisor = old.largest, size
    if CODEC.block_scaled:
        largest = gl.maximum(largest, gl.abs(size))
        size = gl.where(gl.abs(size) < largest * _LEAST, largest * _LEAST, size)
        divisor = gl.where(size == 0, 1.0, size)
    return Unit(size, largest, old.size / divisor)


@gluon.jit
def times(sums: gl.tuple, factors: gl.tuple) -> gl.tuple:
    """`factors` has a tensor for each half, or is empty."""
    scaled = ()
    for i in gl.static_range(len(sums)):
        scaled += (sums[i] * factors[i % 2][:, None] if len(factors) else sums[i],)
    return scaled
