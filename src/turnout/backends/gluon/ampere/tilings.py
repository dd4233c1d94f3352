"""The shapes of the tiled kernel's work. A warp takes whole strips of 16 weight rows, and all of a tile's tokens."""

from dataclasses import dataclass, replace

from ....device import Gpu
from ....formats.strips import STRIP
from ..operands import Codec

_REGISTERS = 65536  # of a multiprocessor


@dataclass(frozen=True)
class WarpTiling:
    chunk: int  # tokens that are copied, multiplied and finished together
    block_ms: tuple[int, ...]  # a tile takes the first that holds its rows
    block_ks: tuple[int, ...]  # for each: the inputs of a turn
    maxnreg: int
    num_warps: int = 4
    half_n: int = 4 * STRIP  # weight rows

    @property
    def shared_bytes(self) -> int:
        return 2 * max(m * k for m, k in zip(self.block_ms, self.block_ks, strict=True))

    def resident_blocks(self, gpu: Gpu) -> int:
        """Several share a multiprocessor, so that one multiplies while another finds or finishes a tile."""
        by_registers = _REGISTERS // (32 * self.num_warps * self.maxnreg)
        return gpu.multiprocessors * min(by_registers, gpu.shared_bytes // self.shared_bytes)


def tiling(narrow: bool, codec: Codec) -> WarpTiling:
    """Registers set the limits. Fewer tokens leave room for more 4-bit weights in flight, to keep memory busy."""
    deep = 256 if codec.lines else 128
    if narrow:
        return WarpTiling(8, (8, 16, 32), (deep, deep, 128), 168)
    if codec.lines and not codec.split_scales:
        return WarpTiling(32, (32, 64, 96, 128), (deep, deep, 128, 128), 255)
    wide = WarpTiling(32, (32, 64, 96), (deep, deep, 128), 255)
    # Dense weights would otherwise take more from L2 than it can give.
    return wide if codec.lines or codec.takes_fp8 else replace(wide, num_warps=8, half_n=8 * STRIP)
