"""A hold on ptxas's scheduling, which no Triton operation gives."""

import triton
import triton.language as tl


@triton.jit
def keep_order() -> None:
    """ptxas moves nothing across this. It is a profiler's event, which costs one instruction."""
    tl.inline_asm_elementwise("pmevent 0; // $0", "=r", [], tl.int32, False, 1)
