"""What the 4-bit formats share: codes [E, out, in / 2], two to a byte with the even input low."""

from itertools import pairwise

import torch

from ..errors import bad_value, check_tensor
from .parts import OUTPUTS, Parts, Shape
from .strips import GRANULE

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the magnitudes; a code's top bit is its sign
CODE_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def wrap_codes(data: torch.Tensor, multiple: int) -> torch.Tensor:
    check_tensor("data", data, ("E", "out", "in/2"), CODE_DTYPES)
    if 2 * data.shape[2] % multiple:
        raise bad_value("data", f"a multiple of {multiple} inputs, two to a byte", f"{2 * data.shape[2]} inputs")
    return as_bytes(data)


def check_inputs(values: torch.Tensor, multiple: int, format: str) -> None:
    if values.shape[2] % multiple:
        raise bad_value("tensor", f"a multiple of {multiple} inputs for {format}", values.shape[2])


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def shape(data: torch.Tensor) -> Shape:
    experts, outputs, pairs = data.shape
    return experts, outputs, 2 * pairs


def split(data: torch.Tensor) -> torch.Tensor:
    """A byte for each code."""
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)


def join(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def random_codes(values: torch.Tensor, generator: torch.Generator | None) -> torch.Tensor:
    experts, outputs, inputs = values.shape
    return values.new_empty(experts, outputs, inputs // 2, dtype=torch.uint8).random_(generator=generator)


def decode_e2m1(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In at least fp32. Placed in fp16's bits, a code reads as its value times 2^-14."""
    codes = split(data).int()
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(torch.int16).view(torch.float16)
    return halves.to(torch.promote_types(dtype, torch.float32)) * 2.0**14


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest code, ties to the even one."""
    codes, magnitudes = values.signbit().to(torch.uint8) << 3, values.abs()
    for lower, (below, above) in enumerate(pairwise(E2M1)):
        middle = (below + above) / 2
        codes += magnitudes >= middle if lower % 2 else magnitudes > middle
    return join(codes)


def cut_groups(parts: Parts, axis: int, span: slice, group: int) -> Parts:
    """For a fixed number of inputs to a scale."""
    if axis == OUTPUTS:
        return parts.map(lambda tensor: tensor[:, span])
    assert parts.scale is not None
    data = parts.data[..., span.start // 2 : span.stop // 2]
    return parts._replace(data=data, scale=parts.scale[..., span.start // group : span.stop // group])


def cut_steps(parts: Parts, axis: int, finest: int) -> tuple[int, ...]:
    """Shares of a layer that can be packed should be packable too."""
    if axis == OUTPUTS:
        return (1,)
    return (finest,) if shape(parts.data)[axis] % GRANULE else (GRANULE, finest)
