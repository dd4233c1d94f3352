"""The kernels that a call launches on a given GPU, which need not be present. Importing this imports Triton."""

from collections.abc import Callable, Hashable
from functools import cache
from itertools import pairwise
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from .. import training
from ..backends.common.launch import Launch, record
from ..device import Gpu
from ..dispatch import execute
from ..dispatch.calls import Call, LayerCall, MatmulCall, PlanCall, RouteCall
from .meta import resized

_RUNNERS: dict[type, Callable[[Any, Gpu | None], object]] = {
    LayerCall: training.layer,
    MatmulCall: training.grouped_mm,
    RouteCall: execute.route,
    PlanCall: execute.plan,
}
_EVERY_COUNT_UP_TO = 64
_ALIGNMENT = 16  # Triton specialises on whether an integer is a multiple of this


def launches(call: Call, gpu: Gpu | None, tokens: int) -> list[Launch]:
    """What the call launches for `tokens` tokens, in order."""
    with record() as found:
        _RUNNERS[type(call)](resized(call, tokens), gpu)
    return found


def distinct_launches(call: Call, gpu: Gpu, max_tokens: int) -> list[Launch]:
    """One launch of each kernel variant that the call needs for 1 to `max_tokens` tokens.

    Backends switch variants at a few token counts. These are found by bisection, between the points of a fine
    geometric grid whose variants differ.
    """
    if isinstance(call, LayerCall):
        call = call._replace(max_scratch_bytes=None)  # a chunk launches what a batch of its size does
    distinct: dict[Hashable, Launch] = {}

    @cache
    def variants(tokens: int) -> tuple[Hashable, ...]:
        found = {signature(launch, gpu): launch for launch in launches(call, gpu, tokens)}
        distinct.update(found)
        return tuple(found)

    grid = [1]
    while grid[-1] < max_tokens:
        step = 1 if grid[-1] < _EVERY_COUNT_UP_TO else grid[-1] // 8
        grid.append(min(grid[-1] + step, max_tokens))
    for low, high in pairwise([1, *grid]):
        _bisect(variants, low, high)
        # A stride of token-minor input is the token count, so its alignment can tell variants apart too.
        variants(max(high - high % _ALIGNMENT, 1))
        variants(min(low | 1, max_tokens))
    return list(distinct.values())


def _bisect(variants: Callable[[int], object], low: int, high: int) -> None:
    if variants(low) != variants(high) and high - low > 1:
        middle = (low + high) // 2
        _bisect(variants, low, middle)
        _bisect(variants, middle, high)


def signature(launch: Launch, gpu: Gpu) -> Hashable:
    """Equal for two launches if Triton runs one compiled kernel for both."""
    _, specialization, options = _binder(launch.kernel, gpu.capability)(*launch.args, **launch.options)
    return launch.kernel, repr(specialization), repr(options)


@cache
def _binder(kernel: Any, capability: int) -> Any:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)
