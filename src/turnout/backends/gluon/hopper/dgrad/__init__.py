"""WorkTile loops that sum over a quantised weight's outputs, for input gradients.

Scales vary along that sum, so weights are decoded, scaled and rounded to bf16 in the registers that wgmma reads.
A warpgroup takes a whole half of the tile, which is 128 of the weight's inputs.
"""

from typing import Any

from .....weights import Weight
from . import fp8_block, mxfp4_packed

DGRAD_LOOPS: dict[str, Any] = {"fp8_block": fp8_block, "mxfp4_packed": mxfp4_packed}


def has_dgrad_loop(weight: Weight) -> bool:
    return weight.format in DGRAD_LOOPS and weight.block == DGRAD_LOOPS[weight.format].BLOCK
