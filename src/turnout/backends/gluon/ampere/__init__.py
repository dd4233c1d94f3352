"""Gluon kernels for GPUs whose fastest products are `mma.sync`: SM80, SM86, SM89 and SM120."""

from functools import partial

from ... import Layer, Matmul
from ...common.numerics import weights_of
from .. import limits, paths
from ..formats import codec_of
from ..tiled import crowd_of
from ..tiled import grouped_mm as multiply_in_tiles
from . import tiled

forward, scratch_bytes = partial(paths.forward, tiled), partial(paths.scratch_bytes, tiled)
grouped_mm, takes_shared = partial(multiply_in_tiles, tiled), partial(paths.takes_shared, tiled)


def decline(work: Layer | Matmul) -> str | None:
    return limits.decline(work, takes_input_major=False)


def defer(work: Layer | Matmul) -> str | None:
    """Why the Triton backend is the better choice, if it is."""
    assert work.gpu is not None
    rounds_to_fp8 = work.gpu.capability >= 89 and work.precision != "high"
    if rounds_to_fp8 and codec_of(weights_of(work)[0], work.x.dtype).takes_fp8 and crowd_of(tiled, work) != "few":
        return "it does not use the FP8 tensor cores, which are faster for this many tokens"
    return None
