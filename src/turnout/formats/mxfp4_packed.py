"""MXFP4 in the order of Hopper's tensor-core fragments, so that a few shifts and masks decode it in registers.

A strip is 16 outputs, and a granule is 64 inputs of a strip: one 16-byte load for each lane of a warp.

    data   int32 [E, strips, granules, 128]    8 rows x 4 lanes x (upper or lower 8 rows) x 2 groups
    scale  uint8 [E, strips, granules + 1, 32]  8 rows x (upper or lower 8 rows) x 2 groups

A word holds a lane's 8 codes of one group. They decode to their value times 2^-126, and the scale bytes carry the
2^126 that undoes this. That fits a byte only up to scale 128, so each row's excess over 128 is taken out of its
scales and applied to the finished sum. The last granule of `scale` starts with these 16 excesses; 127 means NaN.
"""

import torch

from ..errors import bad_value, check_tensor
from . import mxfp4

STRIP, GRANULE = 16, 64
_FOLDED, _LARGEST_SCALE = 126, 128

# Where bits 0-2 (magnitude) and 3 (sign) of a lane's code go in its word, by register and by half of the register.
_BITS = (
    ((0, 1, 2, 9), (16, 17, 18, 25)),
    ((4, 5, 6, 13), (20, 21, 22, 29)),
    ((10, 11, 12, 19), (26, 27, 28, 3)),
    ((14, 7, 8, 15), (30, 23, 24, 31)),
)


def wrap(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None
) -> tuple[torch.Tensor, torch.Tensor | None, None]:
    check_tensor("data", data, ("E", "strips", "granules", 128), (torch.int32,))
    experts, strips, granules, _ = data.shape
    check_tensor("scale", scale, (experts, strips, granules + 1, 32), (torch.uint8,), data.device)
    assert scale is not None
    for name, tensor in ("data", data), ("scale", scale):  # `Module.to(memory_format=...)` would reorder both
        if tensor.stride(3) != 1 or (tensor.shape[2] > 1 and tensor.stride(2) != tensor.shape[3]):
            raise bad_value(name, "contiguous strips, as `prepare` makes them", f"strides {tensor.stride()}")
    return data, scale, None


def shape(data: torch.Tensor) -> tuple[int, int, int]:
    return data.shape[0], data.shape[1] * STRIP, data.shape[2] * GRANULE


def decode(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None, dtype: torch.dtype
) -> torch.Tensor:
    assert scale is not None
    return mxfp4.decode(*unpack(data, scale), None, dtype)


def empty(experts: int, outputs: int, inputs: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    strips, granules = outputs // STRIP, inputs // GRANULE
    return (
        torch.empty(experts, strips, granules, 128, dtype=torch.int32, device=device),
        torch.empty(experts, strips, granules + 1, 32, dtype=torch.uint8, device=device),
    )


def pack(data: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From checkpoint layout. Temporaries are several times the input, so give it one expert at a time."""
    experts, outputs, inputs = mxfp4.shape(data)
    strips, granules = outputs // STRIP, inputs // GRANULE
    pairs = data.reshape(experts, strips, 2, 8, granules, 2, 4, 4)  # ..., lower rows, row, granule, group, reg, lane
    words = torch.zeros_like(pairs[..., 0, :], dtype=torch.int32)
    for register, (low, high) in enumerate(_BITS):
        pair = pairs[..., register, :].int()
        for bit, place in enumerate(low + high):
            words |= (pair >> bit & 1) << place
    words = words.permute(0, 1, 4, 3, 6, 2, 5).reshape(experts, strips, granules, 128)

    excess = scale.amax(2, keepdim=True).clamp(min=_LARGEST_SCALE) - _LARGEST_SCALE
    folded = (scale - excess + _FOLDED).reshape(experts, strips, 2, 8, granules, 2).permute(0, 1, 4, 3, 2, 5)
    last = torch.nn.functional.pad(excess.reshape(experts, strips, 1, STRIP), (0, 32 - STRIP))
    return words, torch.cat((folded.reshape(experts, strips, granules, 32), last), 2)


def unpack(data: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The exact inverse of `pack`."""
    experts, strips, granules, _ = data.shape
    words = data.reshape(experts, strips, granules, 8, 4, 2, 2).permute(0, 1, 5, 3, 2, 6, 4)
    pairs = torch.zeros(experts, strips, 2, 8, granules, 2, 4, 4, dtype=torch.uint8, device=data.device)
    for register, (low, high) in enumerate(_BITS):
        for bit, place in enumerate(low + high):
            pairs[..., register, :] |= ((words >> place & 1) << bit).to(torch.uint8)

    folded = scale[:, :, :granules].reshape(experts, strips, granules, 8, 2, 2).permute(0, 1, 4, 3, 2, 5)
    excess = scale[:, :, granules, :STRIP].reshape(experts, strips * STRIP, 1)
    scales = folded.reshape(experts, strips * STRIP, 2 * granules) - _FOLDED + excess
    return pairs.view(experts, strips * STRIP, granules * GRANULE // 2), scales
