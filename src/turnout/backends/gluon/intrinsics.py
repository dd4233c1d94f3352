"""The Gluon names that differ between Triton versions, and the PTX that Gluon has no name for."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.language.core import builtin

# The new name comes first: the old ones live on as stubs that raise.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))  # one element for each lane of a lone warp
MINUS_ZERO = ".reg .b32 zero; mov.b32 zero, 0x80008000;"  # makes `fma` a product: before SM90, bf16 has no `mul`


@builtin
def either(condition: gl.tensor, first: Any, second: Any, _semantic: Any = None) -> Any:
    """`where` on every member of two records that are alike; `second` if there is no `first`.

    A device function could not return a record that holds None. Pass the result on, as it cannot be assigned either.
    """
    if isinstance(first, gl.tuple):
        members = [either(condition, *pair, _semantic=_semantic) for pair in zip(first, second, strict=True)]
        members = [gl.constexpr(None) if each is None else each for each in members]
        return gl.tuple(members, gl.tuple_type([each.type for each in members], second.type.fields))
    left, right = (each.value if isinstance(each, gl.constexpr) else each for each in (first, second))
    if left is None or (not isinstance(left, gl.tensor) and not isinstance(right, gl.tensor) and left == right):
        return second
    return gl.where(condition, first, second, _semantic=_semantic)


@gluon.jit
def run(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX + " // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def load_acquire(pointer: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [pointer], gl.int32, False, 1)


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same int32, which LLVM cannot take apart and compute again inside a loop."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, True, 1)


@gluon.jit
def fresh_zero() -> gl.tensor:
    """What is computed from it cannot be moved out of a loop, where it would hold registers throughout."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def prefetch(addresses: gl.tensor) -> None:
    """The 128-byte line at each int64 address, into L2."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], gl.int32, False, 1)


@gluon.jit
def arrive_after_copies(barrier: gl.shared_memory_descriptor) -> None:
    """Each thread arrives once its own `async_load`s have landed."""
    async_copy.mbarrier_arrive(barrier, increment_count=False)
