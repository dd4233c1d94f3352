"""What the formats with 4-bit codes answer alike."""

import torch

from ....weights import Weight


def decline(weight: Weight, x: torch.dtype) -> str | None:
    return "it takes fp32 x only with fp32 weights" if x == torch.float32 else None


def tile_kind(weight: Weight, x: torch.dtype, scaled: bool, native_fp8: bool) -> str:
    """Unaligned rows take registers that the tile of 64 tokens does not have."""
    return "narrow 4-bit" if weight.shape[2] % 32 else "4-bit"
