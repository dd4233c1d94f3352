"""What the lanes of a warp do together, and the barriers between warps."""

import numpy as np

from .machine import instruction

LANES = np.arange(32)
REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def whole_warps(t, s):
    """A gate: lanes wait for the rest of their warp."""
    if len(t.ids) % 32 == 0 and (t.ids[31::32] == t.ids[::32] | 31).all() and not (t.ids[::32] & 31).any():
        return np.False_
    return np.bincount(t.warps)[t.warps] < 32


def by_warp(t, s, type):
    """The first source. The last is the mask of the lanes that take part."""
    assert (t.get(s.operands[-1], "s32") == -1).all(), "The emulator knows only masks of all lanes"
    return t.get(s.operands[1], type).reshape(-1, 32)


def as_mask(bits):
    return (bits.astype(np.int64) << LANES).sum(-1)


@instruction("shfl.sync", "up down bfly idx", whole_warps)
def shuffle(t, s):
    lane, (b, c) = t.ids & 31, (t.get(each, "s32") for each in s.operands[2:4])
    b, segment = b & 31, c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    mode = s.modifiers[1]
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
    inside = source >= bound if mode == "up" else source <= bound
    values = np.take_along_axis(by_warp(t, s, "b32"), np.where(inside, source, lane).reshape(-1, 32), 1).ravel()
    t.set(s.operands[0], np.stack([values, inside]) if isinstance(s.operands[0], np.ndarray) else values)


@instruction("redux.sync", " ".join(REDUCTIONS), whole_warps)
def reduce_lanes(t, s):
    assert s.types[0] != "f32", "The emulator reduces only integers"
    t.set(s.operands[0], REDUCTIONS[s.modifiers[1]].reduce(by_warp(t, s, s.types[0]), 1).repeat(32))


@instruction("vote.sync", "ballot all any", whole_warps)
def vote(t, s):
    count = {"ballot": as_mask, "all": lambda votes: votes.all(1), "any": lambda votes: votes.any(1)}[s.modifiers[1]]
    t.set(s.operands[0], count(by_warp(t, s, "pred")).repeat(32))


@instruction("match.any.sync", gate=whole_warps)
def match(t, s):
    values = by_warp(t, s, s.types[0])
    t.set(s.operands[0], as_mask(values[:, :, None] == values[:, None, :]).ravel())


@instruction("elect.sync", gate=whole_warps)
def elect(t, s):
    t.set(s.operands[0], np.stack([0 * t.ids, t.ids & 31 == 0]))


@instruction("bar.warp.sync", gate=whole_warps)
@instruction("wgmma.fence", "sync aligned", whole_warps)
def meet_lanes(t, s):
    """The gate does it all."""


class Barriers:
    FREE, RELEASED = -1, -2

    def __init__(self, machine):
        self.state = np.full(machine.size, self.FREE)  # or the number of the barrier that the thread waits at


def await_barrier(t, s):
    """A gate, which also counts arrivals. Without a count, a barrier is for the threads that have not ended."""
    machine, state = t.machine, t.machine.part(Barriers).state
    numbers = t.get(s.operands[0], "s32")
    state[t.at] = np.where(state[t.at] == Barriers.FREE, numbers, state[t.at])
    by_block = state.reshape(-1, machine.block_size)
    needed = machine.alive.reshape(by_block.shape).sum(1)
    if len(s.operands) > 1:
        needed = machine.program.literals[s.operands[1]]
    for number in np.unique(numbers):
        present = by_block == number
        full = present.sum(1) >= needed
        passing = present & full[:, None]
        by_block[passing] = Barriers.RELEASED
        machine.shared.synchronise(passing.reshape(len(passing), -1, 32).any(2))
    return state[t.at] != Barriers.RELEASED


@instruction("bar.sync barrier.sync", "cta aligned", await_barrier)
def pass_barrier(t, s):
    t.machine.part(Barriers).state[t.at] = Barriers.FREE
