"""Starting weights on their way into L2 while the kernel before is still running, and memory would be idle."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .mxfp4 import STRIP
from .operands import Matrix


@gluon.jit
def thread_numbers() -> gl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def prefetch_rows(matrix: Matrix, expert: gl.tensor, output: gl.tensor, size: gl.tensor, mask: gl.tensor) -> None:
    """The first `size` bytes of a row for each thread. That is a multiple of 16, and no more than a row has."""
    start, row = matrix.data + expert.to(gl.int64) * matrix.strides[0], matrix.first + output * matrix.step
    if matrix.data.dtype.element_ty == gl.int32:  # the rows of a packed strip lie intermixed
        start += row // STRIP * matrix.strides[1] + row % STRIP * (size // 4)
    else:
        start += row.to(gl.int64) * matrix.strides[1]
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r,r",
        [start, gl.cast(size, gl.int32), mask.to(gl.int32)],
        gl.int32,
        False,
        1,
    )
