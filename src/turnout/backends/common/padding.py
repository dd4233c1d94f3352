"""The sides of a tile are powers of two. `padded` and `width` are the forms that a kernel can call."""

import triton


def power_of_two(n: int) -> int:
    """The least one that is at least n. Triton's own takes microseconds on the host."""
    return 1 << (n - 1).bit_length()


def whole_warps(size: int, groups: int = 1) -> int:
    """The columns of a tile that holds `size` values: each group is padded to a power of two, and so is the row."""
    return max(32, 1 << ((groups - 1).bit_length() + (size // groups - 1).bit_length()))


padded = triton.constexpr_function(power_of_two)
width = triton.constexpr_function(whole_warps)


@triton.constexpr_function
def log2(power: int) -> int:
    return power.bit_length() - 1
