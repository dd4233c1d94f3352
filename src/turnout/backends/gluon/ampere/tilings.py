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
    """Registers set the limits: at 128 tokens some variants spill. Few tokens leave room for more weights in flight."""
    deep, is_dense = 256 if codec.lines else 128, not (codec.lines or codec.takes_fp8)
    if narrow:
        return WarpTiling(8, (8, 16, 32), (deep, deep, 128), 255 if is_dense else 168)
    wide = WarpTiling(32, (32, 64, 96), (deep, deep, 128), 255)
    return replace(wide, num_warps=8, half_n=8 * STRIP) if is_dense else wide  # or it takes more than L2 can give
