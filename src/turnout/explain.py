"""What a call of the layer would do, without running it."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from . import dispatch, functional
from .calls import LayerCall, result_buffer
from .device import Gpu, gpu_of
from .rehearsal import describe, resized
from .routing import Routing
from .selection import BEST_FIRST, choose, refusal


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Print it, or read its fields.

    Attributes:
        backend: the one that runs the routed experts.
        declined: why each better backend does not. It is empty if the backend was asked for by name.
        shared_backend: the one that runs the shared expert, if there is one.
        kernels: those launched for one chunk, in order. The PyTorch backend has none of its own.
        scratch_bytes: a bound on the temporary memory held at any one time.
        chunks: into how many runs of tokens `max_scratch_bytes` cuts the batch.
    """

    backend: str
    declined: dict[str, str]
    shared_backend: str | None
    kernels: tuple[str, ...]
    scratch_bytes: int
    chunks: int

    def __str__(self) -> str:
        lines = [("backend", self.backend), *((f"not {name}", why) for name, why in self.declined.items())]
        if self.shared_backend is not None:
            lines.append(("shared", self.shared_backend))
        if self.kernels:
            lines.append(("kernels", ", ".join(self.kernels)))
        chunks = f", for each of {self.chunks} chunks in turn" if self.chunks > 1 else ""
        lines.append(("scratch", f"{self.scratch_bytes / 2**20:.2f} MiB{chunks}"))
        return "\n".join(f"{label:<12}{text}" for label, text in lines)


def explain(*args: Any, **options: Any) -> Explanation:
    """Takes the arguments of `moe` or of `apply_experts`, and raises what they would. It launches nothing."""
    routed = "routing" in options or any(isinstance(arg, Routing) for arg in args)
    call = describe(functional.apply_experts if routed else functional.moe, *args, **options)
    assert isinstance(call, LayerCall)
    with torch.no_grad():
        return explain_for(call, gpu_of(call.x.device))


def explain_for(call: LayerCall, gpu: Gpu | None) -> Explanation:
    empty = len(call.x) == 0
    call = resized(call, len(call.x) or 1)  # backends are never shown an empty batch
    whole = dispatch.routed_layer(call, result_buffer(call), gpu)
    chunks = [dispatch.slice_layer(whole, rows) for rows in dispatch.chunks(call, whole)]

    routed, shared_backend = chunks[0], None
    if call.experts.shared is not None:
        shared, routed = dispatch.with_shared(routed, None, routed.x.device)
        shared_backend = choose(shared, dispatch.shared_backend(call))
    backend = choose(routed, call.backend)
    better = takewhile(lambda name: name != backend, () if call.backend or gpu is None else BEST_FIRST)

    kernels: tuple[str, ...] = ()
    if backend != "torch" and not empty:
        from .variants import launches

        kernels = tuple(launch.name for launch in launches(call, gpu, len(routed.x)))
    return Explanation(
        backend=backend,
        declined={name: str(refusal(name, routed)) for name in better},
        shared_backend=shared_backend,
        kernels=kernels,
        scratch_bytes=0 if empty else max(dispatch.scratch_bytes(call, chunk) for chunk in (chunks[0], chunks[-1])),
        chunks=0 if empty else len(chunks),
    )
