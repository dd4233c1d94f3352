"""The tensor cores. Each instruction sums in fp64 and rounds once, which is a little better than a GPU does."""

import re

import numpy as np

from .copies import Reads, swizzled
from .machine import instruction
from .memory import Fault
from .numbers import decode
from .warps import whole_warps


def left_operand(t, rows, type):
    """[warps, 16, k]. Lane 4g + q holds the qth word of rows g and g + 8, and then the same of the next four words."""
    words = t.get(rows, "b32").reshape(-1, 2, len(t.ids) // 32, 8, 4).transpose(2, 1, 3, 0, 4)
    return decode(words.reshape(len(words), 16, -1), type)


def right_operand(t, rows, type):
    """[warps, 8, k]."""
    words = t.get(np.atleast_1d(rows), "b32").reshape(-1, len(t.ids) // 32, 8, 4).transpose(1, 2, 0, 3)
    return decode(words.reshape(len(words), 8, -1), type)


def product(a, b):
    """As the registers hold it. Of every 8 columns, lane 4g + q has columns 2q and 2q + 1 of rows g and g + 8."""
    sums = a.astype(np.float64) @ b.astype(np.float64).mT
    return sums.reshape(len(a), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * len(a))


@instruction("mma.row.col", "sync aligned m16n8k4 m16n8k8 m16n8k16 m16n8k32", whole_warps)
def multiply(t, s):
    (target, a, b, addend), (total, left, right, _) = s.operands, s.types
    assert total in ("f32", "s32"), "The emulator sums only in 32 bits"
    t.write(target, total, product(left_operand(t, a, left), right_operand(t, b, right)) + t.read(addend, total))


class Products(Reads):
    """The sums of a wgmma are there at once, and what touches its registers before the wait is a fault."""

    def __init__(self, machine):
        super().__init__(machine)
        statements = machine.program.statements
        held = {row for each in statements if each.name == "wgmma" for row in rows_of(vectors(each.operands))}
        self.suspects = {id(each) for each in statements if each.name != "wgmma" and held & rows_of(each.operands)}
        machine.watch = self.check

    def check(self, t, s):
        """A move may be the compiler's own, and then ptxas gives both names one register."""
        if id(s) in self.suspects and s.name != "mov":
            touched, written = rows_of(s.operands), rows_of(s.operands[:1])
            for warp in t.warps[::32]:
                for sums, operand in (registers for group in self.groups[warp] for _, registers in group):
                    if touched & sums or written & operand:
                        raise Fault("A register of a wgmma that has not been waited for is used")


def vectors(operands):
    return [each for each in operands if isinstance(each, np.ndarray)]


def rows_of(operands):
    return {row for each in operands if isinstance(each, int | np.ndarray) for row in np.ravel(each).tolist()}


def shared_operand(t, descriptor, rows, type, transposed, registers):
    """[warps, rows, k]. `rows` are each warp's, and the descriptor says how groups of 8 of them are laid out."""
    bits = t.get(descriptor, "s64")[::32, None, None]
    start, leading, stride = ((bits >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    line = np.array([16, 128, 64, 32])[bits >> 62 & 3]
    assert (line > 16).all() and not (bits >> 49 & 7).any(), "The emulator knows only swizzled tiles with no offset"
    if transposed:
        byte, k = 2 * rows[:, ::8, None], np.arange(16)
        offsets = byte // line * leading + byte % line + k // 8 * stride + k % 8 * line
    else:
        offsets = rows[:, :, None] // 8 * stride + rows[:, :, None] % 8 * line + np.array([0, 16])
    addresses = swizzled(start + offsets, line).reshape(len(bits), -1)
    values = decode(t.machine.part(Products).begin(addresses, t.warps[::32], registers).view(np.uint32), type)
    return (values.reshape(len(bits), -1, 16, 8).mT if transposed else values).reshape(len(bits), rows.shape[1], -1)


SHAPES = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16, 32))


@instruction("wgmma.mma_async", "sync aligned " + SHAPES, whole_warps)
def multiply_by_group(t, s):
    (sums, a, b, accumulates, *flags), (total, left, right) = s.operands, s.types
    assert total == "f32", "The emulator sums only in fp32"
    sign_a, sign_b, *transposed = (t.machine.program.literals[each] for each in flags)
    transposed_a, transposed_b = [0, 0, *transposed][-2:]
    registers = rows_of([sums]), rows_of(vectors([a]))
    if isinstance(a, np.ndarray):
        a = left_operand(t, a, left)
    else:
        a = shared_operand(t, a, t.warps[::32, None] % 4 * 16 + np.arange(16), left, transposed_a, registers)
    columns = np.arange(int(re.search(r"m64n(\d+)", s.text)[1]))[None]
    total = product(a if sign_a == sign_b else -a, shared_operand(t, b, columns, right, transposed_b, registers))
    t.write(sums, "f32", total + np.where(t.get(accumulates, "pred"), t.read(sums, "f32"), 0))


@instruction("wgmma.commit_group", "sync aligned", whole_warps)
def commit_products(t, s):
    t.machine.part(Products).commit(t)


@instruction("wgmma.wait_group", "sync aligned", whole_warps)
def await_products(t, s):
    t.machine.part(Products).wait(t, s)
