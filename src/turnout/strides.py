"""How far a strided tensor reaches."""

from collections.abc import Sequence


def last_offset(shape: Sequence[int], strides: Sequence[int]) -> int:
    """That of the last element from the first, in elements."""
    return sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
