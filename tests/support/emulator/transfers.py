"""Loads, stores and atomics."""

import numpy as np

from .machine import instruction
from .numbers import BITS, decode, encode
from .warps import REDUCTIONS, whole_warps

SPACES = "global shared shared::cta "
HINTS = "v2 v4 v8 nc ca cg cs cv lu wb wt weak L1::evict_first L1::evict_last L1::evict_normal L1::no_allocate "
HINTS += "L2::cache_hint L2::64B L2::128B L2::256B "
ORDERS = "relaxed acquire release acq_rel volatile cta gpu sys "
UPDATES = REDUCTIONS | {"exch": lambda old, new: new, "cas": lambda old, wanted, new: np.where(old == wanted, new, old)}


def target(t, s, operand):
    """The memory that a statement names, and each thread's address in it."""
    if "global" in s.modifiers:
        return t.machine.memory, t.address(operand, "global")
    assert "shared" in s.modifiers or "shared::cta" in s.modifiers, "The emulator knows no generic addresses"
    return t.machine.shared, t.address(operand, "shared")


def as_bytes(values):
    """A row of bytes for each thread."""
    return np.ascontiguousarray(np.atleast_2d(values).T).view(np.uint8)


class Turns:
    def __init__(self, machine):
        self.since = np.full(machine.size, -1)  # the turn in which a thread began to wait


def let_others_run(t, s):
    """A gate for what may be polled in a loop."""
    since, turn = t.machine.part(Turns).since, t.machine.turn
    held = (since[t.at] < 0) | (since[t.at] == turn)
    since[t.at] = np.where(held, turn, -1)
    return held


@instruction("ld.param")
def load_parameter(t, s):
    t.set(s.operands[0], t.get(s.operands[1].base, s.types[0]))


@instruction("ld.acquire ld.relaxed ld.volatile", SPACES + HINTS + ORDERS, let_others_run)
@instruction("ld", SPACES + HINTS)
def load(t, s):
    rows, dtype = s.operands[0], BITS[s.types[0]]
    memory, addresses = target(t, s, s.operands[1])
    values = memory.load(addresses, np.size(rows) * dtype.itemsize, t.warps).view(dtype)
    t.set(rows, values.T if np.ndim(rows) else values[:, 0])


@instruction("st", SPACES + HINTS + ORDERS)
def store(t, s):
    memory, addresses = target(t, s, s.operands[0])
    memory.store(addresses, as_bytes(t.get(s.operands[1], s.types[0])), t.warps)
    t.machine.changes += memory is t.machine.memory


@instruction("atom red", SPACES + ORDERS + " ".join(UPDATES) + " noftz", let_others_run)
def update(t, s):
    """The threads that share an address take turns, the last one first."""
    type, (address, *sources) = s.types[0], s.operands[s.name == "atom" :]
    function = next(UPDATES[each] for each in s.modifiers if each in UPDATES)
    memory, addresses = target(t, s, address)
    sources = [t.get(each, type) for each in sources]
    old, left = np.empty_like(sources[0]), np.arange(len(addresses))[::-1]
    with t.machine.shared.unchecked():
        while len(left):
            turn = np.unique(addresses[left], return_index=True)[1]
            now, left = left[turn], np.delete(left, turn)
            old[now] = memory.load(addresses[now], old.itemsize, t.warps[now]).view(old.dtype)[:, 0]
            new = encode(function(*(decode(each[now], type) for each in (old, *sources))), type)
            memory.store(addresses[now], as_bytes(new), t.warps[now])
            t.machine.changes += (new != old[now]).any()
    if s.name == "atom":
        t.set(s.operands[0], old)


def matrix_rows(t, operand, count):
    """The address of each row of 16 bytes, and its warp."""
    addresses = t.address(operand, "shared").reshape(-1, 32)[:, : 8 * count]
    return addresses.ravel(), t.warps[::32].repeat(8 * count)


def transposed(s, matrices):
    return matrices.swapaxes(-1, -2).copy() if "trans" in s.modifiers else matrices


@instruction("ldmatrix.m8n8", "sync aligned x1 x2 x4 trans shared shared::cta", whole_warps)
def load_matrices(t, s):
    rows = np.atleast_1d(s.operands[0])
    addresses, warps = matrix_rows(t, s.operands[1], len(rows))
    matrices = transposed(s, t.machine.shared.load(addresses, 16, warps).view(np.uint16).reshape(-1, len(rows), 8, 8))
    t.set(rows, matrices.view(np.uint32).swapaxes(0, 1).reshape(len(rows), -1))


@instruction("stmatrix.m8n8", "sync aligned x1 x2 x4 trans shared shared::cta", whole_warps)
def store_matrices(t, s):
    rows = np.atleast_1d(s.operands[1])
    addresses, warps = matrix_rows(t, s.operands[0], len(rows))
    matrices = t.get(rows, "b32").reshape(len(rows), -1, 8, 4).swapaxes(0, 1).copy().view(np.uint16)
    t.machine.shared.store(addresses, transposed(s, matrices).view(np.uint8).reshape(-1, 16), warps)


@instruction("movmatrix.m8n8.trans", "sync aligned", whole_warps)
def transpose_matrix(t, s):
    matrices = t.get(s.operands[1], "b32").view(np.uint16).reshape(-1, 8, 8)
    t.set(s.operands[0], transposed(s, matrices).view(np.uint32).ravel())
