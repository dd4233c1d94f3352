"""Measuring time and memory."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch
from harness import DEVICE, Graph

from turnout.cli.timing import _FLUSH_FLOATS, _on_gpu

Name = TypeVar("Name")
Run = Callable[[], object]
ROUNDS, MIB, GIB = 7, 2**20, 2**30


def in_turns(timers: Mapping[Name, Callable[[], float]], rounds: int = ROUNDS) -> dict[Name, float]:
    """Each timer's median. They take turns, so that a drifting clock favours none."""
    times: dict[Name, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for _ in range(rounds):
        for name in order:
            times[name].append(timers[name]())
        order = order[1:] + order[:1]
    return {name: statistics.median(each) for name, each in times.items()}


def cold_microseconds(graphs: Mapping[Name, Graph]) -> dict[Name, float]:
    """Each graph's median time from a cold L2."""
    flush = torch.ones(_FLUSH_FLOATS, device=DEVICE)
    seconds = in_turns({name: partial(_on_gpu, graph.replay, flush) for name, graph in graphs.items()})
    return {name: 1e6 * each for name, each in seconds.items()}


def wall_milliseconds(run: Run, repeats: int = 1) -> float:
    """The mean, from an idle GPU until it is idle again."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / repeats


def step_milliseconds(run: Run, repeats: int = 10) -> float:
    """The median of eager steps that follow each other, so the host's time counts where the GPU has to wait for it."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events))


def peak_bytes(run: Run) -> int:
    """Beyond what was allocated before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before
