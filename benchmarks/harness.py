"""What the benchmarks share: compiling on every core, CUDA graphs, timing in turns, and checking sampled rows."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from turnout import testing
from turnout.backends.common.launch import Launch
from turnout.cli.timing import _FLUSH_FLOATS, _on_gpu
from turnout.device import Gpu, gpu_of
from turnout.dispatch.calls import Call
from turnout.dryrun import variants
from turnout.dryrun.meta import token_count

DEVICE = torch.device("cuda", 0)
CHECKED_ROWS = 256
ROUNDS = 7
_MOST_WORKERS = 16  # each holds a CUDA context


class Graph(NamedTuple):
    replay: Callable[[], None]
    out: torch.Tensor
    call: Callable[[], torch.Tensor]  # keeps alive the tensors that the graph points into

    def errors(self, rows: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Those of the given rows in a new replay, or inf if any row at all was left unwritten."""
        self.out.fill_(torch.nan)
        self.replay()
        return testing.row_errors(self.out[rows], expected).where(self.out.isfinite().all(), torch.inf)


def capture(call: Callable[[], torch.Tensor], pool: Any = None) -> Graph:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        out = call()
    return Graph(graph.replay, out, call)


def microseconds(graphs: dict[str, Graph]) -> dict[str, float]:
    """Each graph's median time from a cold L2. They take turns, so that a drifting clock favours none."""
    flush, names = torch.ones(_FLUSH_FLOATS, device=DEVICE), list(graphs)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(ROUNDS):
        for name in names:
            seconds[name].append(_on_gpu(graphs[name].replay, flush))
        names = names[1:] + names[:1]
    return {name: 1e6 * statistics.median(each) for name, each in seconds.items()}


def sample(tokens: int, seed: int = 0) -> torch.Tensor:
    """The tokens to check, as the oracle is slow."""
    return torch.randperm(tokens, generator=torch.Generator().manual_seed(seed))[:CHECKED_ROWS].to(DEVICE)


@contextmanager
def compiling(calls: Callable[[], list[Call]]) -> Iterator[None]:
    """While the body runs, other processes fill Triton's cache with the kernels of these calls on meta tensors."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_compile, calls, index) for index in range(workers)]  # before we count
        count = len(_launches(calls))
        jobs += [pool.submit(_compile, calls, index) for index in range(workers, count)]
        print(f"Compiling {count} kernels", flush=True)
        yield
    for error in filter(None, (job.exception() for job in jobs)):
        print(f"A kernel did not compile ahead of time: {error!r:.300}", flush=True)


def _compile(calls: Callable[[], list[Call]], index: int) -> None:
    if index < len(launches := _launches(calls)):
        launches[index].load(_gpu().capability)  # the launcher goes into the cache too


@cache
def _launches(calls: Callable[[], list[Call]]) -> list[Launch]:
    found = [launch for call in calls() for launch in variants.launches(call, _gpu(), token_count(call))]
    distinct = {launch.variant(_gpu().capability): launch for launch in found}
    return sorted(distinct.values(), key=lambda launch: -launch.effort)


def _gpu() -> Gpu:
    gpu = gpu_of(DEVICE)
    assert gpu is not None
    return gpu
