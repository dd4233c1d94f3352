"""Runs some blocks of a kernel at once. All threads that have reached a statement carry it out together."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .memory import POISON, SHARED_BASE, Fault, SharedMemory
from .numbers import BITS, decode, encode

_PATIENCE = 300  # turns of every waiting thread in which nothing is stored
INSTRUCTIONS = defaultdict(list)


class Instruction(NamedTuple):
    words: frozenset  # the modifiers that set it apart from others of its name
    modifiers: frozenset
    run: object
    gate: object  # says which of the threads must wait


def instruction(names, modifiers="", gate=None):
    """Registers `run(threads, statement)`. A statement with a modifier that is not listed is not taken for it."""

    def register(run):
        for name, *words in (each.split(".") for each in names.split()):
            INSTRUCTIONS[name].append(Instruction(frozenset(words), frozenset([*words, *modifiers.split()]), run, gate))
        return run

    return register


def link(program):
    """Each statement with its instruction."""

    def find(statement):
        for each in INSTRUCTIONS[statement.name]:
            if each.words <= set(statement.modifiers) <= each.modifiers:
                return statement, each.run, each.gate
        raise NotImplementedError(f"The emulator does not know `{statement.text}`")

    return [find(statement) for statement in program.statements]


class Threads:
    """Some of a machine's threads, in order. A vector's values have a row for each of its registers."""

    def __init__(self, machine, ids):
        self.machine, self.ids = machine, ids
        self.are_a_range = len(ids) and ids[-1] - ids[0] + 1 == len(ids)
        self.at = slice(ids[0], ids[-1] + 1) if self.are_a_range else ids

    @cached_property
    def warps(self):
        return self.ids >> 5

    @cached_property
    def blocks(self):
        return self.ids // self.machine.block_size

    def where(self, mask):
        return self if mask.all() else Threads(self.machine, self.ids[mask])

    def _index(self, rows):
        return (rows if self.are_a_range or type(rows) is int else rows[:, None]), self.at

    def get(self, rows, type):
        """The bits, or the integers, of that type."""
        return self.machine.registers[self._index(rows)].astype(BITS[type])

    def set(self, rows, bits):
        self.machine.registers[self._index(rows)] = bits

    def read(self, rows, type):
        return decode(self.get(rows, type), type)

    def write(self, rows, type, values, *how):
        self.set(rows, encode(values, type, *how))

    def address(self, operand, space):
        if space == "global":
            return self.get(operand.base, "s64") + operand.offset
        return (self.get(operand.base, "s32") + operand.offset).astype(np.int64)


class Machine:
    def __init__(self, program, values, block_size, blocks=range(1), grid=1, shared_bytes=0, memory=None, races=True):
        self.program, self.block_size, self.size = program, block_size, block_size * len(blocks)
        self.memory = memory
        self.shared = SharedMemory(blocks, -(-block_size // 32), shared_bytes, races, _narrowest_store(program))
        self.first_block, self.turn, self.changes, self.parts = blocks[0], 0, 0, {}
        self.watch = None  # sees each statement before it runs
        self.alive = np.ones(self.size, bool)
        self.registers = np.full((len(program.rows), self.size), POISON, np.uint64)
        thread = np.arange(block_size)
        special = {"%tid.x": thread, "%ntid.x": block_size, "%ctaid.x": np.array(blocks)[:, None], "%nctaid.x": grid}
        special |= {"%laneid": thread & 31, "%warpid": thread >> 5, "global_smem": SHARED_BASE}
        for name, value in (special | values).items():
            if ((), name) in program.rows:
                self.registers[program.rows[(), name]].reshape(-1, block_size)[:] = value
        self.registers[list(program.literals)] = np.array(list(program.literals.values()), np.uint64)[:, None]

    def part(self, kind):
        """State that only some instructions need."""
        if kind not in self.parts:
            self.parts[kind] = kind(self)
        return self.parts[kind]

    def run(self, code):
        """The earliest statement goes first, so that threads which took different branches meet again."""
        self.ready, self.waiting, idle, seen = {0: np.arange(self.size)}, {}, 0, 0
        with np.errstate(all="ignore"):
            while self.ready or self.waiting:
                if not self.ready:
                    idle, seen = idle + 1 if seen == self.changes else 0, self.changes
                    if idle > _PATIENCE:
                        stuck = [self._describe(code[at][0], ids) for at, ids in self.waiting.items()]
                        raise Fault("\n".join(["Deadlock. These wait:", *stuck]))
                    self.ready, self.waiting, self.turn = self.waiting, {}, self.turn + 1
                self._advance(code, min(self.ready))

    def _advance(self, code, at):
        """Runs the threads at one statement until they branch, wait or meet others."""
        threads = Threads(self, _merged(self.ready.pop(at), self.waiting.pop(at, None)))
        while at < len(code):
            statement, run, gate = code[at]
            try:
                active = self._guarded(threads, statement)
                if gate and len(active.ids) and (held := gate(active, statement)).any():
                    held = np.isin(threads.warps, active.warps[held])
                    self.waiting[at] = threads.ids[held]
                    if held.all():
                        return
                    threads = threads.where(~held)
                    active = self._guarded(threads, statement)
                if len(active.ids):
                    if self.watch:
                        self.watch(active, statement)
                    if (jumps := run(active, statement)) is not None:
                        if active is not threads:
                            self._resume(at + 1, np.setdiff1d(threads.ids, active.ids, assume_unique=True))
                        for target, ids in jumps:
                            self._resume(target, ids)
                        return
            except Exception as error:
                error.add_note(self._describe(statement, threads.ids))
                raise
            at += 1
            if at in self.ready or at in self.waiting:
                return self._resume(at, threads.ids)

    def _guarded(self, threads, statement):
        if statement.guard is None:
            return threads
        return threads.where(threads.get(statement.guard, "pred") != statement.negated)

    def _resume(self, at, ids):
        self.ready[at] = _merged(ids, self.ready.get(at))

    def _describe(self, statement, ids):
        blocks, threads = np.divmod(ids, self.block_size)
        who = f"warps {np.unique(threads >> 5)} of blocks {np.unique(blocks) + self.first_block}"
        return f"{who} at `{statement.text[:200]}`, {statement.place}"


def _narrowest_store(program):
    """In bytes. Warps may share a word of shared memory, if each keeps to its own part."""
    stores = [s for s in program.statements if s.name == "st" and "global" not in s.modifiers]
    return min([4, *(BITS[s.types[0]].itemsize * np.size(s.operands[1]) for s in stores)])


def _merged(ids, others):
    return ids if others is None else np.sort(np.concatenate([ids, others]))


@instruction("bra", "uni")
def branch(t, s):
    return [(s.operands[0][0], t.ids)]


@instruction("brx.idx", "uni")
def branch_by_index(t, s):
    index = t.get(s.operands[0], "u32")
    return [(s.operands[1][each], t.ids[index == each]) for each in np.unique(index)]


@instruction("ret exit")
def leave(t, s):
    t.machine.alive[t.at] = False
    t.machine.changes += 1
    return []


@instruction("trap")
def trap(t, s):
    raise Fault("The kernel trapped")


@instruction("fence membar", "proxy async shared::cta global acquire release acq_rel sc cta gpu gl sys")
@instruction("griddepcontrol", "wait launch_dependents")
@instruction("setmaxnreg", "inc dec sync aligned")
@instruction("createpolicy", "fractional L2::evict_first L2::evict_normal L2::evict_last")
@instruction("nanosleep pmevent prefetch", "global L1 L2 L2::evict_last L2::evict_normal")
def do_nothing(t, s):
    """Kernels run one after another here, and there are no caches."""
