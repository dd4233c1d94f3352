"""A checksum of tensors' bits, computed where they lie. It depends on the order of the values, and not on strides."""

from collections.abc import Sequence

import torch

_KEYS = 2**14
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def make_keys(device: torch.device) -> torch.Tensor:
    """Odd int64 that look random. No generator makes them, so they are the same on every rank and in a CUDA graph."""
    keys = torch.arange(1, _KEYS + 1, device=device)
    for _ in range(3):
        keys = keys * _GOLDEN_RATIO
        keys = keys ^ (keys >> 29)
    return keys | 1


def checksum(tensors: Sequence[torch.Tensor], keys: torch.Tensor) -> torch.Tensor:
    """One int64. Each run of 32-bit words is summed with a key for each place, and then so are the sums.

    Sums that wrap are exact in any order. Words are half as wide as keys so that flipped sign bits do not cancel.
    """
    sums = (_as_words(tensors) * keys).sum(1)
    while len(sums) * 2 > _KEYS:
        sums = (_as_words([sums]) * keys).sum(1)
    words = sums.view(torch.int32)
    return (words * keys[: len(words)]).sum(0, keepdim=True)


def _as_words(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their bytes, padded with zeros, as int32 [rows, keys]."""
    tensors = sorted(tensors, key=lambda tensor: -tensor.itemsize)  # which aligns each one
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors]
    words = torch.empty(sum(sizes) // (4 * _KEYS) + 1, _KEYS, dtype=torch.int32, device=tensors[0].device)
    *places, padding = words.view(-1).view(torch.uint8).split([*sizes, words.nbytes - sum(sizes)])
    for place, tensor in zip(places, tensors, strict=True):
        place.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    padding.zero_()
    return words
