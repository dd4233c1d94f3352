"""The process that `dispatch.background` starts. It reads assignments, and compiles their kernels on every core."""

import multiprocessing
import os
import pickle
import select
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from ..backends.common.compiling import is_cached, once
from ..backends.common.launch import Launch
from .variants import assigned_launches

_IDLE_SECONDS = 30
_BYTES_EACH = 2**30  # what compiling the largest kernel takes
_pending: list[tuple[str, Launch, int]] = []  # a launch cannot be pickled, so forks find it here


class AbsentGpu(NamedTuple):
    """As much of Triton's driver as compiling takes."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability  # keys Triton's cache of kernels, so it must differ between targets

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def _compile(number: int) -> None:
    variant, launch, capability = _pending[number]
    triton.runtime.driver.set_active(AbsentGpu(capability))

    def with_launcher() -> None:
        kernel = launch.compile()
        with suppress(Exception):  # Triton 3.6 has a C compiler build one for each signature; later ones do not
            CudaLauncher(kernel.src, kernel.metadata)

    if not is_cached(variant):
        once(variant, with_launcher, wait=False)


def _count_workers() -> int:
    """One core is left to the caller."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)) - 1, memory // 2 // _BYTES_EACH, len(_pending)))


def _serve(message: bytes) -> None:
    triton.knobs.cache.dir, assignments = pickle.loads(message)
    found = {
        variant: (variant, launch, each.gpu.capability)
        for each in assignments
        for variant, launch in assigned_launches(each).items()
        if not is_cached(variant)
    }
    _pending[:] = sorted(found.values(), key=lambda each: -each[1].effort)
    with ProcessPoolExecutor(_count_workers(), multiprocessing.get_context("fork")) as pool:
        for number in range(len(_pending)):
            pool.submit(_compile, number)


def _read(count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += os.read(sys.stdin.fileno(), count - len(data)) or sys.exit()
    return data


if __name__ == "__main__":
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
        _serve(_read(int.from_bytes(_read(8))))
