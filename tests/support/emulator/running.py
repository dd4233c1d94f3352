"""Runs a kernel that Triton has compiled, or a piece of inline assembly."""

from functools import cache, lru_cache

import numpy as np
import torch

from . import arithmetic, copies, products, transfers, warps  # noqa: F401
from .machine import Machine, link
from .memory import Fault, GlobalMemory
from .parsing import Program, parse_kernel

_MOST_VALUES = 2**23  # in the registers of the blocks that run at once
_MOST_THREADS = 4096
_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


@lru_cache(64)
def _load(ptx):
    program, parameters, block_size = parse_kernel(ptx)
    return program, link(program), parameters, block_size


def run_kernel(kernel, programs, args, gpu, races=True):
    """Blocks start in order, at least one for each multiprocessor at a time."""
    program, code, parameters, block_size = _load(kernel.asm["ptx"])
    if (shared := kernel.metadata.shared) > gpu.shared_bytes:
        raise Fault(f"{kernel.name} needs {shared} bytes of shared memory, of {gpu.shared_bytes}")
    tensors, maps = [], []
    values = [*_flatten(tuple(kernel.src.signature.values()), args, kernel, tensors, maps), 0, 0]  # Triton's scratch
    values, memory = dict(zip(parameters, values, strict=True)), GlobalMemory(tensors)
    at_once = max(gpu.multiprocessors, min(_MOST_THREADS, _MOST_VALUES // len(program.rows or [0])) // block_size)
    for first in range(0, programs, at_once):
        blocks = range(first, min(first + at_once, programs))
        machine = Machine(program, values, block_size, blocks, programs, shared, memory, races)
        machine.tensor_maps = maps
        try:
            machine.run(code)
        except Exception as error:
            error.add_note(f"in {kernel.name}, whose PTX is {kernel.metadata_group[kernel.name + '.ptx']}")
            raise


def _flatten(type, value, kernel, tensors, maps):
    """The bits of the parameters that an argument becomes."""
    if isinstance(type, tuple):
        for each in zip(type, value, strict=True):
            yield from _flatten(*each, kernel, tensors, maps)
    elif type.startswith("*"):
        tensors.append(value)
        yield value.data_ptr()
    elif type.startswith("tensordesc"):
        layout = kernel.metadata.tensordesc_meta[len(maps)]
        box, line = tuple(layout["block_size"]), 16 << layout["swizzle"]
        maps.append(copies.TensorMap(value.base.data_ptr(), layout["elem_size"], value.shape, value.strides, box, line))
        tensors.append(value.base)
        yield from (len(maps) - 1, *value.shape, *value.strides)
    elif type in _FLOATS:
        yield int.from_bytes(torch.tensor([value], dtype=_FLOATS[type]).view(torch.uint8).numpy(), "little")
    elif type != "constexpr":
        yield int(value) % 2**64


@cache
def _load_inline(text, operands):
    program = Program(text, [f"${number}" for number in range(operands)])
    for number in range(operands):
        program.row(f"${number}")  # also those that the text does not use
    return program, link(program)


def run_inline(text, inputs, output_dtypes, pack):
    """As `inline_asm_elementwise`, which puts `pack` elements in as few 32-bit registers as will hold them."""

    def registers(array):
        return array.reshape(-1, pack).view(f"u{min(4, array.itemsize * pack)}").T

    outputs = [np.empty(inputs[0].shape if inputs else 1, dtype) for dtype in output_dtypes]
    results = [column for each in outputs for column in registers(each)]
    given = [column for each in inputs for column in registers(np.ascontiguousarray(each))]
    program, code = _load_inline(text, len(results) + len(given))
    machine = Machine(program, {f"${at}": each for at, each in enumerate(given, len(results))}, len(results[0]))
    machine.run(code)
    for number, column in enumerate(results):
        column[:] = machine.registers[program.row(f"${number}")]
    return outputs
