"""Plain floating-point weights."""

import torch

from ..errors import bad_value, check_tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def wrap(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None
) -> tuple[torch.Tensor, None, None]:
    check_tensor("data", data, ("E", "out", "in"), DTYPES)
    if scale is not None:
        raise bad_value("scale", "None for dense weights", "a tensor")
    if block is not None:
        raise bad_value("block", "None for dense weights", block)
    return data, None, None


def shape(data: torch.Tensor) -> tuple[int, int, int]:
    experts, outputs, inputs = data.shape
    return experts, outputs, inputs


def decode(
    data: torch.Tensor, scale: torch.Tensor | None, block: tuple[int, int] | None, dtype: torch.dtype
) -> torch.Tensor:
    return data.to(dtype)
