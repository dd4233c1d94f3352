"""MXFP4 as checkpoints store it: codes [E, out, in/2] and scales [E, out, in/32], in bytes."""

from itertools import pairwise

import torch

from ..errors import bad_value, check_tensor

GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
CODE_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.int8, torch.float8_e8m0fnu)


def wrap(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None
) -> tuple[torch.Tensor, torch.Tensor, None]:
    if block is not None:
        raise bad_value("block", "None for MXFP4 weights", block)
    if isinstance(data, torch.Tensor) and data.ndim == 4:  # gpt-oss gives each group an axis
        check_tensor("data", data, ("E", "out", "in/32", GROUP // 2), CODE_DTYPES)
        if data.shape[2] > 1 and data.stride(2) != data.stride(3) * GROUP // 2:
            raise bad_value("data", "groups that follow each other in memory", f"strides {data.stride()}")
        data = data.flatten(2)
    check_tensor("data", data, ("E", "out", "in/2"), CODE_DTYPES)
    experts, outputs, inputs = shape(data)
    if inputs % GROUP:
        raise bad_value("data", f"a multiple of {GROUP} inputs, two to a byte", f"{inputs} inputs")
    check_tensor("scale", scale, (experts, outputs, inputs // GROUP), SCALE_DTYPES, data.device)
    assert scale is not None
    return _as_bytes(data), _as_bytes(scale), None


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def shape(data: torch.Tensor) -> tuple[int, int, int]:
    experts, outputs, pairs = data.shape
    return experts, outputs, 2 * pairs


def decode(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None, dtype: torch.dtype
) -> torch.Tensor:
    assert scale is not None
    exact = torch.promote_types(dtype, torch.float32)
    codes = torch.stack((data & 15, data >> 4), -1).flatten(2).int()
    # Placed in fp16's bits, a code reads as its value times 2^-14.
    values = ((codes & 7) << 9 | (codes & 8) << 12).to(torch.int16).view(torch.float16).to(exact) * 2.0**14
    factors = scale.view(torch.float8_e8m0fnu).to(exact)
    return (values.unflatten(2, (-1, GROUP)) * factors[..., None]).flatten(2).to(dtype)


def encode(values: torch.Tensor, block: tuple[int, int] | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes the smallest scale that clips nothing, and rounds to the nearest code, ties to the even one.

    A group that is not finite gets the scale 255, which is NaN.
    """
    if values.shape[2] % GROUP:
        raise bad_value("tensor", f"a multiple of {GROUP} inputs for MXFP4", values.shape[2])
    groups = values.float().unflatten(2, (-1, GROUP))
    largest = groups.abs().amax(3)
    fraction, exponent = torch.frexp(largest)
    exponent = (exponent - 3 + (fraction > 0.75)).clamp(-127, 126)  # the largest code, 6, is 0.75 x 2^3
    magnitudes = groups.abs() * (127 - exponent << 23).view(torch.float32)[..., None]

    codes = groups.signbit().to(torch.uint8) << 3
    for lower, (below, above) in enumerate(pairwise(MAGNITUDES)):
        middle = (below + above) / 2
        codes += magnitudes >= middle if lower % 2 else magnitudes > middle
    codes = codes.flatten(2)
    scale = (exponent + 127).masked_fill(~largest.isfinite(), 255)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scale.to(torch.uint8)
