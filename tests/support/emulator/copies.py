"""cp.async, TMA and mbarriers. A copy's target is poisoned at once, and the data lands when someone waits for it."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from .machine import instruction
from .memory import IN_FLIGHT, POISON, Fault, check_aligned

SHARED = "shared shared::cta shared::cluster "
HINTS = "L2::cache_hint L2::64B L2::128B L2::256B "


def reserve(shared, addresses, size, warps):
    poison = np.full((len(addresses), size // 4), POISON >> 32, np.uint32).view(np.uint8)
    return shared.store(addresses, poison, warps, IN_FLIGHT)


class Copies:
    """Those of cp.async that are under way. One is due by its group or, for an mbarrier, by when it began."""

    def __init__(self, machine):
        self.shared, self.pending, self.begun = machine.shared, [], 0
        self.groups, self.groups_due, self.begun_due, self.time = np.zeros((4, machine.size), int)

    def land(self):
        pending, self.pending = self.pending, []
        for number, *copy in pending:
            ids, groups, places, data = copy
            due = (groups < self.groups_due[ids]) | (number < self.begun_due[ids])
            if due.any():
                self.shared.put(places[due], data[due], ids[due] >> 5, self.time[ids[due], None])
                copy = [each[~due] for each in copy]
            if len(copy[0]):
                self.pending.append((number, *copy))

    def land_earlier(self, ids, begun, time):
        self.begun_due[ids], self.time[ids] = begun, time
        self.land()


@instruction("cp.async.ca cp.async.cg", "global " + SHARED + HINTS)
def copy(t, s):
    machine, copies = t.machine, t.machine.part(Copies)
    target, source, size, *rest = s.operands[: -1 if "L2::cache_hint" in s.modifiers else None]
    size, sources = machine.program.literals[size], t.address(source, "global")
    wanted = t.get(rest[0], "u32") if rest else np.full(len(sources), size)
    if (wanted > size).any():
        raise Fault(f"A copy of {size} bytes is told to read {wanted.max()}")
    check_aligned(sources[wanted > 0], size)
    data, whole = np.zeros((len(sources), size), np.uint8), wanted == size
    data[whole] = machine.memory.load(sources[whole], size)
    for at in np.flatnonzero(~whole & (wanted > 0)):
        data[at, : wanted[at]] = machine.memory.load(sources[at] + np.arange(wanted[at]), 1)[:, 0]
    places = reserve(machine.shared, t.address(target, "shared"), size, t.warps)
    copies.pending.append((copies.begun, t.ids, copies.groups[t.ids], places, data))
    copies.begun += 1


@instruction("cp.async.commit_group")
def commit_copies(t, s):
    t.machine.part(Copies).groups[t.at] += 1


@instruction("cp.async.wait_group cp.async.wait_all")
def await_copies(t, s):
    copies = t.machine.part(Copies)
    if not s.operands:
        commit_copies(t, s)
    copies.groups_due[t.at] = copies.groups[t.at] - (t.machine.program.literals[s.operands[0]] if s.operands else 0)
    copies.time[t.at] = t.machine.shared.now(t.warps)
    copies.land()


class Mbarrier:
    def __init__(self, count):
        self.count, self.missing, self.bytes, self.phase = count, count, 0, 0
        self.hearing, self.heard = 0, 0  # the clocks of those who arrived in this phase, and in finished ones
        self.landings, self.due = [], []

    def arrive(self, t, count=0, bytes=0, landing=None):
        self.missing, self.bytes = self.missing - count, self.bytes + bytes
        self.hearing = np.maximum(self.hearing, t.machine.shared.release(np.unique(t.warps)))
        self.landings += [landing] if landing else []
        t.machine.changes += 1
        if self.missing < 0:
            raise Fault(f"An mbarrier for {self.count} arrivals gets more")
        if self.missing == self.bytes == 0:
            self.missing, self.phase, self.heard = self.count, self.phase + 1, self.hearing
            self.landings, self.due = [], self.due + self.landings


class Mbarriers(dict):
    def __init__(self, machine):
        super().__init__()

    def __missing__(self, place):
        raise Fault("This mbarrier is not initialised")


def by_place(t, operand):
    places = t.machine.shared.locate(t.address(operand, "shared"), 8, t.warps)
    return [(int(place), places == place) for place in np.unique(places)]


def by_mbarrier(t, operand):
    return [(t.machine.part(Mbarriers)[place], t.where(mask)) for place, mask in by_place(t, operand)]


@instruction("mbarrier.init", SHARED)
def initialise(t, s):
    for place, mask in by_place(t, s.operands[0]):
        t.machine.part(Mbarriers)[place] = Mbarrier(int(t.get(s.operands[1], "u32")[mask][0]))
        t.machine.shared.is_mbarrier[place // 8] = True


@instruction("mbarrier.inval", SHARED)
def invalidate(t, s):
    for place, _ in by_place(t, s.operands[0]):
        t.machine.part(Mbarriers).pop(place, None)
        t.machine.shared.is_mbarrier[place // 8] = False


@instruction("mbarrier.arrive", SHARED + "expect_tx release cta")
def arrive(t, s):
    for barrier, some in by_mbarrier(t, s.operands[1]):
        number = int(some.get(s.operands[2], "u32").sum()) if len(s.operands) > 2 else len(some.ids)
        barrier.arrive(some, *((len(some.ids), number) if "expect_tx" in s.modifiers else (number,)))


@instruction("cp.async.mbarrier.arrive", SHARED + "noinc")
def arrive_after_copies(t, s):
    copies = t.machine.part(Copies)
    for barrier, some in by_mbarrier(t, s.operands[0]):
        landing = partial(copies.land_earlier, some.ids, copies.begun, t.machine.shared.now(some.warps))
        barrier.arrive(some, len(some.ids) * ("noinc" in s.modifiers), landing=landing)


def await_phase(t, s):
    phases = np.empty(len(t.ids), int)
    for place, mask in by_place(t, s.operands[1]):
        phases[mask] = t.machine.part(Mbarriers)[place].phase
    return (phases ^ t.get(s.operands[2], "s32")) & 1 == 0


@instruction("mbarrier.try_wait.parity mbarrier.test_wait.parity", SHARED + "acquire cta", await_phase)
def pass_phase(t, s):
    for barrier, some in by_mbarrier(t, s.operands[1]):
        while barrier.due:
            barrier.due.pop(0)()
        t.machine.shared.acquire(np.unique(some.warps), barrier.heard)
    t.set(s.operands[0], 1)


class TensorMap(NamedTuple):
    """The innermost axis comes last."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # the bytes of a line; 16 if there is no swizzle

    def elements(self, corner, start):
        """Each element's global address and whether it exists; and the shared address of each 16 bytes."""
        check_aligned(np.array([start]), 128)
        check_aligned(np.array([corner[-1] * self.itemsize]), 16)
        index = np.indices(self.box).reshape(len(self.box), -1).T + corner
        inside = ((index >= 0) & (index < self.shape)).all(1)
        in_shared = swizzled(start + np.arange(0, len(index) * self.itemsize, 16), self.swizzle)
        return self.address + index @ self.strides * self.itemsize, inside, in_shared


def swizzled(addresses, line):
    return addresses ^ (addresses >> 7 & line // 16 - 1) << 4


def boxes(t, in_global, in_shared):
    for thread in (t.where(t.ids == each) for each in t.ids):
        map = t.machine.tensor_maps[thread.get(in_global.base, "u64")[0]]
        corner, start = thread.get(in_global.corner, "s32")[::-1, 0], thread.address(in_shared, "shared")[0]
        addresses, inside, units = map.elements(corner, start)
        yield thread, map.itemsize, addresses[inside], inside, units, thread.warps.repeat(len(units))


BOXES = "1d 2d 3d 4d 5d tile global " + SHARED + HINTS


@instruction("cp.async.bulk.tensor.mbarrier::complete_tx::bytes", BOXES)
def load_box(t, s):
    shared = t.machine.shared
    for thread, itemsize, addresses, inside, units, warps in boxes(t, s.operands[1], s.operands[0]):
        data = np.zeros((len(inside), itemsize), np.uint8)
        data[inside] = t.machine.memory.load(addresses, itemsize)
        places = reserve(shared, units, 16, warps)
        landing = partial(shared.put, places, data.reshape(-1, 16), warps, shared.now(thread.warps))
        by_mbarrier(thread, s.operands[2])[0][0].arrive(thread, bytes=-data.size, landing=landing)


class Reads:
    """Each warp's groups of asynchronous reads from shared memory, the last of which is still open."""

    def __init__(self, machine):
        self.shared, self.groups = machine.shared, defaultdict(lambda: [[]])

    def begin(self, addresses, warps, registers=None):
        """Reads 16 bytes at each address, [warps, count]."""
        places = self.shared.locate(addresses, 16, warps[:, None])
        for warp, its_places in zip(warps, places, strict=True):
            self.groups[warp][-1].append((its_places, registers))
        return self.shared.load(addresses.ravel(), 16, warps.repeat(addresses.shape[1]), IN_FLIGHT)

    def commit(self, t):
        for warp in np.unique(t.warps):
            self.groups[warp].append([])

    def wait(self, t, s):
        for warp in np.unique(t.warps):
            groups = self.groups[warp]
            while len(groups) > 1 + t.machine.program.literals[s.operands[0]]:
                if places := [each for each, _ in groups.pop(0)]:
                    self.shared.note_read(np.concatenate(places), 16, np.array([warp]))


class BoxReads(Reads):
    pass


@instruction("cp.async.bulk.tensor.bulk_group", BOXES)
def store_box(t, s):
    for thread, itemsize, addresses, inside, units, _ in boxes(t, s.operands[0], s.operands[1]):
        data = t.machine.part(BoxReads).begin(units[None], thread.warps)
        t.machine.memory.store(addresses, data.reshape(-1, itemsize)[inside])


@instruction("cp.async.bulk.commit_group")
def commit_boxes(t, s):
    t.machine.part(BoxReads).commit(t)


@instruction("cp.async.bulk.wait_group", "read")
def await_boxes(t, s):
    t.machine.part(BoxReads).wait(t, s)
