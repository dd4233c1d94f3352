"""Moving 4-bit codes from a producer's order to ours, which is two inputs to a byte, the even one low."""

import torch

from ...formats import nibbles

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    flat = words.contiguous().view(-1)  # as a last axis of size 1 may have any stride
    return flat.view(torch.uint8).view(*words.shape[:-1], -1)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    """Along the last axis, the lowest nibble first."""
    return nibbles.split(as_bytes(packed))


def unpack_awq(words: torch.Tensor) -> torch.Tensor:
    return unpack(words).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2)


def repack_awq(words: torch.Tensor) -> torch.Tensor:
    """`pack(unpack_awq(words).mT)`, but faster, as it transposes whole words."""
    experts, inputs, columns = words.shape
    rows = words.new_empty(experts, columns, 8, inputs // 2, dtype=torch.uint8)
    words = words.mT.contiguous()
    for output, nibble in enumerate(_AWQ_NIBBLES):
        rows[:, :, output] = pack((words >> 4 * nibble).to(torch.uint8) & 15)
    return rows.flatten(1, 2)


def pack(codes: torch.Tensor) -> torch.Tensor:
    if codes.shape[-1] % 2:
        raise ValueError(f"expected an even number of inputs, got {codes.shape[-1]}")
    return nibbles.join(codes)
