"""The kernels that a call launches on a given GPU, which need not be present."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import ops, training
from ..backends.common.launch import Launch, record
from ..backends.common.outline import CallOutline
from ..device import Gpu
from ..dispatch import execute
from ..dispatch.background import Assignment
from ..dispatch.calls import (
    Call,
    LayerCall,
    LogitsCall,
    MatmulCall,
    PlanCall,
    RouteCall,
    inputs,
    result_dtype,
    with_logits,
)
from .meta import resized, token_count

_RUNNERS: dict[type, Callable[[Any, Gpu | None], Any]] = {
    LayerCall: training.layer,
    MatmulCall: training.grouped_mm,
    RouteCall: execute.route,
    LogitsCall: execute.logits,
    PlanCall: execute.plan,
}


class TrainingStep(NamedTuple):
    forward: list[Launch]
    backward: list[Launch]
    kept_bytes: int


@torch.no_grad()
def launches(call: Call, gpu: Gpu | None, tokens: int) -> list[Launch]:
    """What the call launches for `tokens` tokens, in order."""
    with record() as found:
        _RUNNERS[type(call)](resized(call, tokens), gpu)
    return found


def training_step(call: Any, trained: tuple[bool, ...], gpu: Gpu | None, tokens: int) -> TrainingStep:
    """What it launches when some of its inputs need a gradient. Hooks on those, and autograd, are left alone."""
    (call,), _ = CallOutline.of(resized(call, tokens)).on_meta()
    for tensor, flag in zip(inputs(call), trained, strict=True):
        tensor.requires_grad_(flag)
    kept: list[torch.Tensor] = []
    steps: list[tuple[LogitsCall, torch.Tensor]] = []

    def project(step: LogitsCall) -> torch.Tensor:
        steps.append((step, execute.logits(step, gpu).detach().requires_grad_(bool(_wanted(step)))))
        return steps[-1][1]

    with record() as forward:
        with torch.enable_grad():
            call = with_logits(call, project) if isinstance(call, LayerCall) else call
            call = ops.for_training(call, lambda choice: execute.route(choice, gpu).expert_ids)
        with torch.no_grad():
            if isinstance(call, RouteCall):
                result = execute.route(call, gpu).weights
            elif isinstance(call, LogitsCall):
                result = execute.logits(call, gpu)
            else:
                call = call._replace(out=None, out_dtype=result_dtype(call))
                keeps = isinstance(call, LayerCall) and training.keeps(call)
                result = training.layer(call, gpu, kept) if keeps else _RUNNERS[type(call)](call, gpu)
    with record() as backward, torch.no_grad():
        training.gradients(call, _wanted(call), result, kept, gpu)
        for step, logits in steps:
            if logits.requires_grad:
                training.gradients(step, _wanted(step), logits, [], gpu)
    return TrainingStep(forward, backward, sum(tensor.nbytes for tensor in kept))


def _wanted(call: Call) -> list[torch.Tensor]:
    return [tensor for tensor in inputs(call) if tensor.requires_grad]


def _counts(max_tokens: int) -> list[int]:
    """A variant serves a whole octave of token counts, or begins or ends at a power of two.

    Both ends of each octave are tried also because a stride may be the count, and Triton looks at its alignment.
    """
    ends = {count for power in range(max_tokens.bit_length()) for count in (2**power, 2**power + 1)}
    last = max_tokens - max_tokens % 16, max_tokens - 1, max_tokens
    return sorted(count for count in ends.union(last) if 0 < count <= max_tokens)


def distinct_launches(
    call: Call, gpu: Gpu, max_tokens: int, trained: tuple[bool, ...] | None = None
) -> dict[str, Launch]:
    """One launch of each kernel variant that the call needs for 1 to `max_tokens` tokens, its own count's first."""
    if isinstance(call, LayerCall) and trained is None:
        call = call._replace(max_scratch_bytes=None)  # a chunk launches what a batch of its size does
    found: list[Launch] = []
    for tokens in min(token_count(call), max_tokens), *_counts(max_tokens):
        if trained is not None:
            step = training_step(call, trained, gpu, tokens)
            found += step.forward + step.backward
        found += launches(call, gpu, tokens)
    return {launch.variant(gpu.capability): launch for launch in found}


def assigned_launches(assignment: Assignment) -> dict[str, Launch]:
    (call,), _ = assignment.call.on_meta()
    return distinct_launches(call, assignment.gpu, assignment.max_tokens, assignment.trained)
