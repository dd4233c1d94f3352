"""What a call of the layer would do, without running it."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from .. import functional
from ..backends import Layer, Matmul
from ..device import Gpu, gpu_of
from ..dispatch import execute
from ..dispatch.calls import LayerCall, inputs, result_buffer, trained_inputs, working_dtype
from ..dispatch.selection import candidates, choose, reason_to_pass_over
from ..routing import Routing, top_k_of
from ..schedule import Plan
from ..weights import has_lora
from .meta import describe, resized
from .variants import TrainingStep, launches, training_step


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Print it, or read its fields.

    Attributes:
        backend: the one that runs the routed experts. With LoRA each product has its own, and this is that of down.
        declined: why each better backend does not. It is empty if the backend was asked for by name.
        shared_backend: the one that runs the shared expert, if there is one.
        shared_place: it runs "inside" the routed experts' kernels, "beside" them in a kernel that overlaps theirs, or
            "before" them in a pass of its own.
        kernels: those launched for one chunk, in order. The PyTorch backend has none of its own.
        scratch_bytes: a bound on the temporary memory held at any one time; None with LoRA, where it is not known.
        chunks: into how many runs of tokens `max_scratch_bytes` cuts the batch.
        training_kernels, backward_kernels: those of the two passes, if the call needs a gradient. All the fields
            above describe it without one.
        kept_bytes: what that forward pass keeps for the backward pass, besides the call's own tensors.
    """

    backend: str
    declined: dict[str, str]
    shared_backend: str | None
    kernels: tuple[str, ...]
    scratch_bytes: int | None
    chunks: int
    training_kernels: tuple[str, ...] = ()
    backward_kernels: tuple[str, ...] = ()
    kept_bytes: int = 0
    shared_place: str | None = None

    def __str__(self) -> str:
        lines = [("backend", self.backend), *((f"not {name}", why) for name, why in self.declined.items())]
        if self.shared_backend is not None:
            place = "" if self.backend == "torch" else f", {self.shared_place} the routed experts' kernels"
            lines.append(("shared", self.shared_backend + place))
        if self.kernels:
            lines.append(("kernels", ", ".join(self.kernels)))
        chunks = f", for each of {self.chunks} chunks in turn" if self.chunks > 1 else ""
        if self.scratch_bytes is not None:
            lines.append(("scratch", f"{self.scratch_bytes / 2**20:.2f} MiB{chunks}"))
        if self.backward_kernels:
            lines += ("training", ", ".join(self.training_kernels)), ("backward", ", ".join(self.backward_kernels))
            lines.append(("kept", f"{self.kept_bytes / 2**20:.2f} MiB"))
        return "\n".join(f"{label:<12}{text}" for label, text in lines)


def explain(*args: Any, **options: Any) -> Explanation:
    """Takes the arguments of `moe`, `apply_experts` or `grouped_experts`, and raises what they would.

    For the whole block, put `moe_block` itself before its arguments.
    """
    routed = "routing" in options or any(isinstance(arg, Routing) for arg in args)
    layer: Any = functional.apply_experts if routed else functional.moe
    if args and args[0] is functional.moe_block:
        layer, args = args[0], args[1:]
    call = describe(functional.grouped_experts if "ends" in options else layer, *args, **options)
    assert isinstance(call, LayerCall)
    trained = trained_inputs(call, [each for each in inputs(call) if each.requires_grad and torch.is_grad_enabled()])
    with torch.no_grad():
        return explain_for(call, gpu_of(call.x.device), trained)


def explain_for(call: LayerCall, gpu: Gpu | None, trained: tuple[bool, ...] | None = None) -> Explanation:
    empty = len(call.x) == 0
    call = resized(call, len(call.x) or 1)  # backends are never shown an empty batch
    whole = execute.routed_layer(call, result_buffer(call), gpu)
    chunks = [execute.slice_layer(whole, rows) for rows in execute.chunks(call, whole)]

    routed, shared_backend, place, adapted = chunks[0], None, None, has_lora(call.experts)
    if call.experts.shared is not None:
        scaled = routed._replace(shared_scale=execute.shared_scale_like(call))
        place = "before" if adapted else execute.shared_place(scaled, call.backend)
    if place == "before":
        shared, routed = execute.with_shared(routed, None)
        shared_backend = choose(
            _down_product(call, shared) if adapted else shared, execute.shared_backend(call.backend)
        )
    work = _down_product(call, routed) if adapted else routed
    backend = choose(work, call.backend)
    better = takewhile(
        lambda name: name != backend, () if call.backend or gpu is None else ("hopper", *candidates(gpu))
    )
    scratch = None if adapted else max(execute.scratch_bytes(call, chunk) for chunk in (chunks[0], chunks[-1]))

    has_kernels = backend != "torch" and not empty
    kernels = launches(call, gpu, len(routed.x)) if has_kernels else []
    step = training_step(call, trained, gpu, len(call.x)) if has_kernels and trained else TrainingStep([], [], 0)
    return Explanation(
        backend=backend,
        declined={name: str(reason_to_pass_over(name, work)) for name in better},
        shared_backend=backend if place in ("inside", "beside") else shared_backend,
        shared_place=place,
        kernels=tuple(launch.name for launch in kernels),
        scratch_bytes=0 if empty else scratch,
        chunks=0 if empty else len(chunks),
        training_kernels=tuple(launch.name for launch in step.forward),
        backward_kernels=tuple(launch.name for launch in step.backward),
        kept_bytes=step.kept_bytes,
    )


def _down_product(call: LayerCall, layer: Layer) -> Matmul:
    down, ids = layer.experts.down, layer.x.new_empty(len(layer.x), top_k_of(layer.routing), dtype=torch.int32)
    plan = Plan(ids.new_empty(down.shape[0] + 1), ids.flatten(), ids)
    dtype = working_dtype(call)
    rows, out = (ids.new_empty(ids.numel(), width, dtype=dtype) for width in (down.shape[2], down.shape[1]))
    return Matmul(rows, None, down, plan, None, None, out, layer.gpu, layer.precision)
