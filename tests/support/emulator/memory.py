"""Global and shared memory, which check each access."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

POISON = 0x7FFF7FFF7FFF7FFF  # NaN in every float type up to fp32, and too large for an index
SHARED_BASE = 1024
IN_FLIGHT = 2**31 - 1  # the time of an asynchronous access that nobody has waited for


class Fault(Exception):
    """What a kernel did is undefined on a GPU, or would stop it."""


def check_aligned(addresses, size):
    if (misses := addresses & size - 1).any():
        raise Fault(f"Misaligned access of {size} bytes at {addresses[misses != 0][0]:#x}")


class GlobalMemory:
    """This process's own memory, as far as it belongs to the storage of a kernel's argument."""

    def __init__(self, tensors):
        storages = [tensor.untyped_storage() for tensor in tensors]
        spans = sorted({(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages if each.nbytes()})
        self.starts, ends = np.array([(0, 0), *spans]).T
        self.ends = np.maximum.accumulate(ends)
        self.origin = spans[0][0] & -16 if spans else 16
        shape = (max(int(self.ends[-1]) - self.origin, 0) + 15 & -16,)
        interface = {"data": (self.origin, False), "shape": shape, "typestr": "|u1", "version": 3}
        self.bytes = np.asarray(SimpleNamespace(__array_interface__=interface))

    def _index(self, addresses, size):
        check_aligned(addresses, size)
        nearest = np.maximum(self.starts.searchsorted(addresses, "right") - 1, 0)
        if (outside := (addresses > self.ends[nearest] - size) | (addresses <= 0)).any():
            address, span = addresses[outside][0], nearest[outside][0]
            start, end = self.starts[span], self.ends[span]
            raise Fault(f"Access outside every argument: {size} bytes at {address - start} in one of {end - start}")
        return (addresses - self.origin) // size

    def load(self, addresses, size, warps=None):
        """[accesses, size] bytes."""
        return self.bytes.view(f"V{size}")[self._index(addresses, size)].view(np.uint8).reshape(-1, size)

    def store(self, addresses, data, warps=None):
        size = data.shape[1]
        self.bytes.view(f"V{size}")[self._index(addresses, size)] = data.view(f"V{size}")[:, 0]


class SharedMemory:
    """Finds races between warps with vector clocks: `clocks[a, b]` is the last time of warp b that a has heard of.

    Each word keeps who wrote it last and when, and when each warp last read it. Warps are numbered across the blocks.
    """

    def __init__(self, blocks, warps, size, races, word):
        self.first_block, self.warps, self.size, self.races = blocks[0], warps, size, races
        self.stride, self.word = size + 15 & -16, word
        words = len(blocks) * self.stride // word
        self.bytes = np.full(words * word // 8, POISON, np.uint64).view(np.uint8)
        self.clocks = np.tile(np.eye(warps, dtype=np.int32), (len(blocks), 1))
        self.writer, self.written = np.zeros(words, np.int8), np.zeros(words, np.int32)
        self.read = np.zeros((warps, words), np.int32)
        self.is_mbarrier = np.zeros(len(self.bytes) // 8, bool)

    def now(self, warps):
        return self.clocks[warps, warps % self.warps]

    def release(self, warps):
        """What these warps, of one block, have heard of. What they do from here on is later."""
        heard = self.clocks[warps].max(0)
        self.clocks[warps, warps % self.warps] += 1
        return heard

    def acquire(self, warps, heard):
        self.clocks[warps] = np.maximum(self.clocks[warps], heard)

    def synchronise(self, members):
        """A barrier in each block. `members` is a mask, [blocks, warps]."""
        clocks, members = self.clocks.reshape(-1, self.warps, self.warps), members[:, :, None]
        heard = (clocks * members).max(1, keepdims=True)
        np.copyto(clocks, heard + np.eye(self.warps, dtype=np.int32), where=members)

    @contextmanager
    def unchecked(self):
        """For atomics, which do not race with each other."""
        races, self.races = self.races, False
        yield
        self.races = races

    def locate(self, addresses, size, warps):
        check_aligned(addresses, size)
        offsets = addresses - SHARED_BASE
        if (outside := (offsets < 0) | (offsets > self.size - size)).any():
            raise Fault(f"Access outside shared memory: {size} bytes at {offsets[outside][0]}, of {self.size}")
        return offsets + warps // self.warps * self.stride

    def load(self, addresses, size, warps, time=None):
        places = self.locate(addresses, size, warps)
        if self.races:
            writer, written, _, units = self._history(places, size)
            late = written.take(units, 0) > self.clocks[warps[:, None], writer.take(units, 0)]
            if late.any():
                at, word = np.argwhere(late)[0]
                when, who = written[units[at], word], writer[units[at], word]
                self._report("reads", places[at], warps[at], "write", who, when)
            self.note_read(places, size, warps, time)
        return self.bytes.view(f"V{size}")[places // size].view(np.uint8).reshape(-1, size)

    def note_read(self, places, size, warps, time=None):
        *_, read, units = self._history(places, size)
        read[warps % self.warps, units] = self.now(warps)[:, None] if time is None else time

    def store(self, addresses, data, warps, time=None):
        places = self.locate(addresses, size := data.shape[1], warps)
        if self.is_mbarrier[places // 8].any() or self.is_mbarrier[(places + size - 1) // 8].any():
            raise Fault("A store overwrites an mbarrier, which a GPU may write back at any time")
        if self.races:
            writer, written, read, units = self._history(places, size)
            if (late := read.take(units, 1) > self.clocks[warps].T[:, :, None]).any():
                who, at, word = np.argwhere(late)[0]
                self._report("writes", places[at], warps[at], "read", who, read[who, units[at], word])
            if (late := written.take(units, 0) == IN_FLIGHT).any():
                at, word = np.argwhere(late)[0]
                self._report("writes", places[at], warps[at], "write", writer[units[at], word], IN_FLIGHT)
        self.put(places, data, warps, self.now(warps)[:, None] if time is None else time)
        return places

    def put(self, places, data, warps, time):
        size = data.shape[1]
        self.bytes.view(f"V{size}")[places // size] = data.view(f"V{size}")[:, 0]
        writer, written, _, units = self._history(places, size)
        writer[units], written[units] = (warps % self.warps)[:, None], time

    def _history(self, places, size):
        words = max(size // self.word, 1)
        writer, written = self.writer.reshape(-1, words), self.written.reshape(-1, words)
        return writer, written, self.read.reshape(self.warps, -1, words), places // (self.word * words)

    def _report(self, does, place, warp, earlier, other, when):
        who = f"warp {warp % self.warps} of block {self.first_block + warp // self.warps}"
        why = "is asynchronous and has not been waited for" if when == IN_FLIGHT else "has no barrier after it"
        raise Fault(f"Race: {who} {does} shared byte {place % self.stride}, and a {earlier} by warp {other} {why}")
