"""4-bit codes in the order of the tensor cores' fragments, so that a few shifts and masks decode them in registers.

A strip is 16 outputs, and a granule is 64 inputs of a strip: one 16-byte load for each lane of a warp.

    data  int32 [E, strips, granules, 128]    8 rows x 4 lanes x (upper or lower 8 rows) x 2 runs of 32 inputs

A word holds a lane's 8 codes of one run, and each format says where their bits lie. A strip's scales come in *lines*
of 8 words, a word for each row and the one 8 below it.

Kernels want a strip to be all gate or all up. So where those rows alternate, the even ones are stored first, and
`data` is [E, 2, strips / 2, granules, 128]. That is a matter of storage only: the weight's rows keep their numbers.
"""

import torch

from ..errors import bad_value, check_tensor
from .parts import Parts, Shape

STRIP, GRANULE = 16, 64

# Where the four bits of a lane's code go in its word, by register and by half of the register.
BitPlaces = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


def wrap(parts: Parts, lines: int | str, dtypes: tuple[torch.dtype, ...]) -> Parts:
    data, scale = parts.data, parts.scale
    halves = (2,) if isinstance(data, torch.Tensor) and is_deinterleaved(data) else ()
    check_tensor("data", data, ("E", *halves, "strips", "granules", 128), (torch.int32,))
    experts, outputs, _ = shape(data)
    check_tensor("scale", scale, (experts, outputs // STRIP, lines, 32 // dtypes[0].itemsize), dtypes, data.device)
    assert scale is not None
    for name, tensor in ("data", data), ("scale", scale):  # `Module.to(memory_format=...)` would reorder both
        if tensor.stride(-1) != 1 or (tensor.shape[-2] > 1 and tensor.stride(-2) != tensor.shape[-1]):
            raise bad_value(name, "contiguous strips, as `prepare` makes them", f"strides {tensor.stride()}")
    if parts.global_scale is not None:
        check_tensor("global_scale", parts.global_scale, (experts, outputs), (torch.float32,), data.device)
    return parts


def shape(data: torch.Tensor) -> Shape:
    return data.shape[0], data.shape[-3] * STRIP * (2 if is_deinterleaved(data) else 1), data.shape[-2] * GRANULE


def is_deinterleaved(data: torch.Tensor) -> bool:
    return data.ndim == 5


def fits(shape: Shape) -> bool:
    return shape[1] % GRANULE == 0 and shape[2] % GRANULE == 0


def deinterleave(rows: torch.Tensor) -> torch.Tensor:
    """The even rows of [E, rows, ...], and then the odd ones."""
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def interleave(rows: torch.Tensor, axis: int = 1) -> torch.Tensor:
    return rows.unflatten(axis, (2, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def half_of(parts: Parts, which: int) -> Parts:
    """The even or the odd rows of a deinterleaved weight, as views."""
    return parts._replace(data=parts.data.flatten(1, 2)).map(lambda tensor: tensor.chunk(2, 1)[which])


def pack_codes(data: torch.Tensor, places: BitPlaces) -> torch.Tensor:
    experts, strips, granules = len(data), data.shape[1] // STRIP, 2 * data.shape[2] // GRANULE
    pairs = data.reshape(experts, strips, 2, 8, granules, 2, 4, 4)  # ..., lower rows, row, granule, run, reg, lane
    words = torch.zeros_like(pairs[..., 0, :], dtype=torch.int32)
    for register, (low, high) in enumerate(places):
        pair = pairs[..., register, :].int()
        for bit, place in enumerate(low + high):
            words |= (pair >> bit & 1) << place
    return words.permute(0, 1, 4, 3, 6, 2, 5).reshape(experts, strips, granules, 128)


def unpack_codes(data: torch.Tensor, places: BitPlaces) -> torch.Tensor:
    experts, strips, granules, _ = data.shape
    words = data.reshape(experts, strips, granules, 8, 4, 2, 2).permute(0, 1, 5, 3, 2, 6, 4)
    pairs = torch.zeros(experts, strips, 2, 8, granules, 2, 4, 4, dtype=torch.uint8, device=data.device)
    for register, (low, high) in enumerate(places):
        for bit, place in enumerate(low + high):
            pairs[..., register, :] |= ((words >> place & 1) << bit).to(torch.uint8)
    return pairs.view(experts, strips * STRIP, granules * GRANULE // 2)


def to_lines(scale: torch.Tensor) -> torch.Tensor:
    """From [E, out, n] to [E, strips, lines, 32 bytes]. A row has two bytes of a word, the upper row first."""
    experts, outputs, count = scale.shape
    each = 2 // scale.itemsize
    rows = scale.reshape(experts, outputs // STRIP, 2, 8, count // each, each)
    return rows.permute(0, 1, 4, 3, 2, 5).flatten(3)


def from_lines(lines: torch.Tensor) -> torch.Tensor:
    return lines.unflatten(3, (8, 2, -1)).permute(0, 1, 4, 3, 2, 5).flatten(1, 3).flatten(2)
