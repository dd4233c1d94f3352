"""Gluon kernels for Hopper (SM90)."""

from functools import partial

from ... import Layer, Matmul
from .. import limits, paths
from ..tiled import grouped_mm as multiply_in_tiles
from . import tiled

forward, scratch_bytes = partial(paths.forward, tiled), partial(paths.scratch_bytes, tiled)
grouped_mm, takes_shared = partial(multiply_in_tiles, tiled), partial(paths.takes_shared, tiled)


def decline(work: Layer | Matmul) -> str | None:
    return limits.decline(work, takes_input_major=isinstance(work, Matmul))
