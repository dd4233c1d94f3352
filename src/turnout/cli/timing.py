"""How long a function takes."""

import time
from collections.abc import Callable

import torch

_BUDGET, _FEWEST, _MOST = 0.25, 3, 30
_FLUSH_FLOATS = 2**27  # several times any L2 cache


def time_calls(call: Callable[[], object], device: torch.device, *, graph: bool = False) -> list[float]:
    """The seconds that each of several calls takes, after a first one.

    On a GPU each starts with a cold L2, as a model's layers do. With `graph`, the host's time is left out.
    """
    call()
    if device.type != "cuda":
        return _repeat(lambda: _on_host(call))
    with torch.cuda.device(device):
        if graph:
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured):
                call()
            call = captured.replay
        flush = torch.ones(_FLUSH_FLOATS, device=device)
        return _repeat(lambda: _on_gpu(call, flush))


def _repeat(measure: Callable[[], float]) -> list[float]:
    times: list[float] = []
    while len(times) < _FEWEST or (len(times) < _MOST and sum(times) < _BUDGET):
        times.append(measure())
    return times


def _on_host(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _on_gpu(call: Callable[[], object], flush: torch.Tensor) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    flush.sum()  # reading leaves no dirty lines to write back
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
