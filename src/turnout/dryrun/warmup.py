"""Compiling ahead of the first request."""

from collections.abc import Callable
from typing import Any

import torch

from ..device import gpu_of
from ..dispatch.calls import inputs
from ..errors import bad_value, check_int
from .meta import describe, token_count


def warmup(operation: Callable[..., Any], /, *args: Any, max_tokens: int, progress: bool = True, **options: Any) -> int:
    """Compiles and loads every kernel that a call can need for up to `max_tokens` tokens, and returns how many.

        turnout.warmup(turnout.moe, x, logits, router, experts, precision="high", max_tokens=8192)

    Nothing is run, and no memory is taken for the tokens. On a CPU there is nothing to compile. It covers calls
    that need no gradient; the kernels of training compile on first use.

    Args:
        operation: `moe`, `apply_experts`, `grouped_mm`, `route` or `plan`.
        args, options: an example call, with any number of tokens. Later calls compile nothing if they differ from
            it only in that number and in the values of their tensors.
        max_tokens: for `grouped_mm` with `ends`, this counts rows.
        progress: show a progress bar, on stderr.
    """
    check_int("max_tokens", max_tokens, 1)
    call = describe(operation, *args, **options)
    if token_count(call) == 0:
        raise bad_value("args", "an example with at least one token", "none")
    device = inputs(call)[0].device
    gpu = gpu_of(device)
    if gpu is None or call.backend == "torch":
        return 0

    from rich.console import Console
    from rich.progress import track

    from .variants import distinct_launches

    with torch.cuda.device(device), torch.no_grad():
        launches = distinct_launches(call, gpu, max_tokens)
        for launch in track(launches, "Compiling kernels", console=Console(stderr=True), disable=not progress):
            launch.load()
    return len(launches)
