"""Compiling a benchmark's kernels on every core, before it needs them."""

import multiprocessing
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache

from harness import DEVICE

from turnout.backends.common.launch import Launch
from turnout.device import gpu_of
from turnout.dispatch.calls import Call
from turnout.dryrun import variants
from turnout.dryrun.meta import token_count

Calls = Callable[..., Iterable[Call]]
_MOST_PROCESSES = 16  # each holds a CUDA context


@contextmanager
def compiling(calls: Calls, *args: Hashable) -> Iterator[None]:
    """While the body runs, other processes fill Triton's cache for `calls(*args)`, which are on meta tensors."""
    processes = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_compile, index, calls, *args) for index in range(processes)]  # before we count
        count = len(_launches(calls, *args))
        jobs += [pool.submit(_compile, index, calls, *args) for index in range(processes, count)]
        print(f"Compiling {count} kernels")
        yield
    for error in filter(None, (job.exception() for job in jobs)):
        print(f"A kernel did not compile ahead of time: {error!r:.300}")


def precompile(calls: Calls, *args: Hashable) -> None:
    with compiling(calls, *args):
        pass


def _compile(index: int, calls: Calls, *args: Hashable) -> None:
    if index < len(launches := _launches(calls, *args)):
        launches[index].load(gpu_of(DEVICE).capability)  # the launcher goes into the cache too


@cache
def _launches(calls: Calls, *args: Hashable) -> list[Launch]:
    """Each call is listed before the next is drawn, so a generator may set something up around it."""
    gpu = gpu_of(DEVICE)
    found = [launch for call in calls(*args) for launch in variants.launches(call, gpu, token_count(call))]
    distinct = {launch.variant(gpu.capability): launch for launch in found}
    return sorted(distinct.values(), key=lambda launch: -launch.effort)
