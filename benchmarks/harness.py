"""Running a case on the GPU as a CUDA graph, and checking a sample of its rows."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from turnout import testing

DEVICE, META = torch.device("cuda", 0), torch.device("meta")
CHECKED_ROWS = 256


class Graph(NamedTuple):
    replay: Callable[[], None]
    out: torch.Tensor
    call: Callable[[], torch.Tensor]  # keeps alive the tensors that the graph points into

    def errors(self, rows: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Those of the given rows in a new replay, or inf if any row at all was left unwritten."""
        self.out.fill_(torch.nan)
        self.replay()
        return testing.row_errors(self.out[rows], expected).where(self.out.isfinite().all(), torch.inf)


def begin() -> None:
    """Names the GPU. From here on each line is written at once, so that a run that is cut short keeps its results."""
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    sys.stdout.reconfigure(line_buffering=True)
    print(torch.cuda.get_device_name())


def attempt(check: Callable[..., bool], *args: Any) -> bool:
    """A case that raises has failed, and the others still run."""
    try:
        return check(*args)
    except Exception:
        print(f"FAILED: {args!r:.200}\n{traceback.format_exc(-3)[-1000:]}", flush=True)
        return False


def conclude(passed: list[bool]) -> None:
    print(f"{sum(passed)} of {len(passed)} pass")
    sys.exit(not all(passed))


def capture(call: Callable[[], torch.Tensor], pool: Any = None) -> Graph:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        out = call()
    return Graph(graph.replay, out, call)


def sample(tokens: int, seed: int = 0) -> torch.Tensor:
    """The tokens to check, as the oracle is slow."""
    return torch.randperm(tokens, generator=torch.Generator().manual_seed(seed))[:CHECKED_ROWS].to(DEVICE)
