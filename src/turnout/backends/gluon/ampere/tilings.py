"""The shapes of the tiled kernel's work. A warp takes whole strips of 16 weight rows, and all of a tile's tokens."""

from dataclasses import dataclass
from math import ceil

from triton.experimental.gluon import language as gl

from ....device import Gpu
from ....formats.strips import STRIP
from ..fragments import ITEM_K
from ..operands import Codec

WARPS = 4
HALF_N = gl.constexpr(WARPS * STRIP)  # weight rows
_REGISTERS = 65536  # of a multiprocessor


@dataclass(frozen=True)
class WarpTiling:
    chunk: int  # tokens that are copied, multiplied and finished together
    block_ms: tuple[int, ...]  # a tile takes the first that holds its rows
    block_ks: tuple[int, ...]  # for each: the inputs of a turn
    maxnreg: int
    load_at: int  # the step of a turn at which the next turn's weights are asked for: once registers are free for them

    @property
    def shared_bytes(self) -> int:
        return 4 * max(m * k for m, k in zip(self.block_ms, self.block_ks, strict=True))

    def resident_blocks(self, gpu: Gpu) -> int:
        """Several share a multiprocessor, so that one multiplies while another finds or finishes a tile."""
        by_registers = _REGISTERS // (32 * WARPS * self.maxnreg)
        return gpu.multiprocessors * min(by_registers, gpu.shared_bytes // self.shared_bytes)


def tiling(narrow: bool, codec: Codec, inputs: tuple[int, int]) -> WarpTiling:
    """Registers set the limits: at 128 tokens some variants spill. Few tokens leave room for more weights in flight."""
    chunk, widths = (8, (8, 16, 32)) if narrow else (32, (32, 64, 96))
    if not (codec.lines or codec.takes_fp8):
        tight = not narrow and any(size % ITEM_K.value for size in inputs)  # a partial last turn's masks take registers
        return WarpTiling(chunk, widths, (128, 128, 128), 255, load_at=3 if tight else 2)
    depths = 256, 256 if narrow and codec.lines else 128, 128
    if codec.block_scaled and any(ceil(size / ITEM_K.value) % 2 for size in inputs):
        depths = 128, 128, 128  # a block past the end would rescale the sums, so a row's bits would depend on its tile
    return WarpTiling(chunk, widths, depths, 168 if narrow else 255, load_at=1)
