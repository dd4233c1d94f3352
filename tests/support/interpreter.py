"""Corrects Triton's interpreter, which is silently wrong about bf16 and FP8. Importing this module is enough.

Casts then match the GPU's: to nearest even, with FP8 saturating. Arithmetic on bf16 stays wrong, so kernels widen
first. Inline PTX runs too, in the emulator. Two of its slowest habits are left out.
Set TRITON_INTERPRET before this import, as it imports Triton.
"""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from support.emulator import run_inline

# The interpreter holds these types as their bits.
NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}

LANGUAGES, patched = {"language": tl, "core": tl.core}, set()

stock_patch_language = interpreter._patch_lang
stock_run_grid = interpreter.GridExecutor.__call__
stock_binary_op = InterpreterBuilder.binary_op
stock_patch_tensor = interpreter._patch_lang_tensor


def widen(handle):
    if handle.dtype.scalar.name not in NARROW:
        return handle
    dtype, _ = NARROW[handle.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(handle.data.copy()).view(dtype).float().numpy(), tl.float32)


def cast(builder, handle, target, rounding=None):
    values = widen(handle).data
    if target.scalar.name not in NARROW:
        return TensorHandle(values.astype(interpreter._get_np_dtype(target)), target.scalar)
    dtype, bits = NARROW[target.scalar.name]
    wide = torch.from_numpy(values.astype(np.float32))
    if dtype == torch.float8_e4m3fn:
        wide = wide.clamp(-448, 448)
    return TensorHandle(wide.to(dtype).view(bits).numpy(), target.scalar)


def binary_op(builder, *args):
    """A comparison keeps its operands' type, so a broadcast turns it to integers. Triton 3.9 refuses such a mask."""
    result = stock_binary_op(builder, *args)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def dot(builder, a, b, total, *_):
    """In fp64, as the last bits of a BLAS's fp32 sums depend on a column's place, and a GPU's do not."""
    product = widen(a).data.astype(np.float64) @ widen(b).data.astype(np.float64)
    return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


def inline_asm(builder, program, constraints, operands, types, pure, pack):
    dtypes = [interpreter._get_np_dtype(each) for each in types]
    results = run_inline(program, [operand.data for operand in operands], dtypes, pack)
    return SimpleNamespace(get_result=lambda i: TensorHandle(results[i], types[i].scalar))


def patch_tensor(tensor, scope):
    """Lets a scalar bound a loop: it is held as an array of one, which NumPy 2.4 no longer takes for an index."""
    stock_patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def patch_language(function):
    """Triton patches its language again for each call of a device function, which is a third of a kernel's time."""
    modules = frozenset(
        name for name, module in LANGUAGES.items() if any(each is module for each in function.__globals__.values())
    )
    if modules not in patched:
        stock_patch_language(function)
        patched.add(modules)


def call_device_function(function, *args, **options):
    patch_language(function.fn)
    return function.rewrite()(*args, **options)


def run_grid(executor, *args, **options):
    patched.clear()  # a grid undoes its own patches when it ends
    return stock_run_grid(executor, *args, **options)


interpreter.InterpretedFunction.__call__ = call_device_function
interpreter.GridExecutor.__call__ = run_grid
# The interpreter works out whether each integer operation overflows, and outside debug mode ignores the answer.
TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None
InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
InterpreterBuilder.binary_op = binary_op
InterpreterBuilder.create_dot = dot
InterpreterBuilder.create_inline_asm = inline_asm
interpreter._patch_lang_tensor = patch_tensor
