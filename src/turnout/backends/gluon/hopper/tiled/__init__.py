"""The tiled kernel that uses TMA and wgmma; see `TiledKernel`."""

from .... import Layer, Matmul, Numerics
from ....common.numerics import weights_of
from ..formats import LOOPS
from .kernel import run_gemms

FEW_ROWS, TAKES_SHARED = 32, True
STEP_MICROSECONDS = {16: 0.44, 8: 0.44, 4: 0.44}


def numerics(work: Layer | Matmul, narrow: bool) -> Numerics:
    return LOOPS[weights_of(work)[0].format].numerics(work, narrow)
