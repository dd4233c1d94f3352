"""Just enough of PTX, on NumPy arrays, for the interpreter to run the decoders' inline assembly as it is written."""

import re
from functools import cache

import numpy as np
import torch


def prmt(low, high, selector):
    source = np.uint64(high) << np.uint64(32) | np.uint64(low)
    result = np.uint32(0)
    for place in range(4):
        choice = int(selector) >> 4 * place & 15
        byte = np.uint32(source >> np.uint64(8 * (choice & 7)) & np.uint64(255))
        result = result | ((byte >> 7) * 255 if choice & 8 else byte) << 8 * place
    return result


def lop3(a, b, c, table):
    result = np.uint32(0)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def paired_fma(dtype):
    def fma(*words):
        a, b, c = (torch.from_numpy(np.array(word, ndmin=1)).view(dtype).view(-1, 2).double() for word in words)
        return (a * b + c).to(dtype).view(torch.uint32).numpy().ravel()

    return fma


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shr.u32": np.right_shift,
    "mul.lo.u32": np.multiply,
    "popc.b32": np.bitwise_count,
    "prmt.b32": prmt,
    "lop3.b32": lop3,
    "fma.rn.f16x2": paired_fma(torch.float16),
    "fma.rn.bf16x2": paired_fma(torch.bfloat16),
}


@cache
def parse(program):
    statements = (re.findall(r"[$\w.]+", statement) for statement in program.split(";"))
    return [words for words in statements if words and words[0] != ".reg"]


def register_type(dtype, pack):
    """Triton puts `pack` elements in as few registers of up to 32 bits as will hold them."""
    return np.dtype(f"u{min(4, np.dtype(dtype).itemsize * pack)}")


def run(program, inputs, output_dtypes, pack):
    shape, threads = inputs[0].shape, inputs[0].size // pack
    outputs = [np.empty((threads, pack), dtype).view(register_type(dtype, pack)) for dtype in output_dtypes]
    packed = [
        np.ascontiguousarray(each).reshape(threads, pack).view(register_type(each.dtype, pack)) for each in inputs
    ]
    columns = [column for operand in outputs + packed for column in operand.T]
    registers = {f"${number}": column for number, column in enumerate(columns)}

    for name, target, *sources in parse(program):
        if name == "mov.b32" and len(sources) == 2:  # mov.b32 {low, high}, word
            registers[target], registers[sources[0]] = registers[sources[1]] & 0xFFFF, registers[sources[1]] >> 16
        else:
            values = [np.uint32(int(each, 0)) if each[0].isdigit() else registers[each] for each in sources]
            registers[target] = INSTRUCTIONS[name](*values)

    for number, column in enumerate(columns[: sum(output.shape[1] for output in outputs)]):
        column[:] = registers[f"${number}"]
    return [output.view(dtype).reshape(shape) for output, dtype in zip(outputs, output_dtypes, strict=True)]
