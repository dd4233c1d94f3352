"""Compiling ahead of the first request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..device import gpu_of
from ..dispatch import background
from ..dispatch.calls import Call, inputs
from ..errors import bad_value, check_choice, check_int
from ..functional import collect_calls
from .meta import describe, token_count
from .variants import assigned_launches


def warmup(
    operation: Callable[..., Any],
    /,
    *args: Any,
    max_tokens: int,
    training: bool | None = None,
    progress: bool = True,
    **options: Any,
) -> int:
    """Compiles and loads every kernel that can be needed for up to `max_tokens` tokens, and returns how many.

        turnout.warmup(model, max_tokens=16384, training=True)
        turnout.warmup(turnout.moe, x, logits, router, experts, precision="high", max_tokens=8192)

    None of Turnout's kernels runs, and no memory is taken for the tokens. On a CPU there is nothing to compile.

    Args:
        operation: `moe_block`, `moe`, `apply_experts`, `grouped_experts`, `grouped_mm`, `router_logits`, `route` or
            `plan`; or a module that calls them. A module is run once, in evaluation mode, with zeros for their results.
        args, options: an example call, with any number of tokens. Later calls compile nothing if they differ from
            it only in that number and in the values of their tensors. A transformers model or an `nn.MoE` needs none.
        max_tokens: with `ends`, this counts rows.
        training: also cover the forward and backward pass of training. By default, if a module is in training mode,
            or if an operation's example needs a gradient.
        progress: show a progress bar, on stderr.
    """
    check_int("max_tokens", max_tokens, 1)
    check_choice("training", training, (None, False, True))
    if isinstance(operation, torch.nn.Module):
        training = operation.training and torch.is_grad_enabled() if training is None else training
        calls = _calls_of(operation, args, options, training)
    else:
        calls = [describe(operation, *args, **options)]
        if training is None:
            training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs(calls[0]))
    if not (calls := [call for call in calls if token_count(call)]):
        raise bad_value("args", "an example with at least one token for Turnout", "none")
    devices = {
        background.Assignment.of(call, gpu, () if training else None, max_tokens): device
        for call in calls
        if (gpu := gpu_of(device := inputs(call)[0].device)) is not None and call.backend != "torch"
    }
    return _load(devices, progress) if devices else 0


def _load(devices: dict[background.Assignment, torch.device], progress: bool) -> int:
    from rich.console import Console
    from rich.progress import track

    from ..backends.common.compiling import is_cached

    found = {
        (variant, device): (launch, assignment.gpu.capability)
        for assignment, device in devices.items()
        for variant, launch in assigned_launches(assignment).items()
    }
    if not all(is_cached(variant) for variant, _ in found):
        background.start(list(devices))
    # The worker begins with the slowest kernels.
    order = sorted(found, key=lambda each: found[each][0].effort)
    for variant, device in track(order, "Compiling kernels", console=Console(stderr=True), disable=not progress):
        launch, capability = found[variant, device]
        with torch.cuda.device(device):
            launch.load(capability)
    return len({variant for variant, _ in found})


def _calls_of(module: torch.nn.Module, args: tuple[Any, ...], options: dict[str, Any], training: bool) -> list[Call]:
    examples = [(module, args, options)] if args or options else list(_own_examples(module))
    if not examples:
        raise bad_value("args", f"an example call of {type(module).__name__}, which has no dummy_inputs", "none")
    eagerly = torch.compiler.set_stance("force_eager")
    with _evaluating(module), eagerly, torch.set_grad_enabled(training), collect_calls() as calls:
        for part, its_args, its_options in examples:
            part(*its_args, **its_options)
    return calls


def _own_examples(module: Any) -> Iterator[tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]]:
    """`dummy_inputs` is what transformers calls a model's example."""
    if (example := getattr(module, "dummy_inputs", None)) is None:
        for child in module.children():
            yield from _own_examples(child)
    else:
        device = next((each.device for each in module.parameters() if not each.is_meta), "cpu")
        yield module, (), {name: tensor.to(device) for name, tensor in example.items()}


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """So that no statistic is updated, and no random number drawn."""
    modes = {each: each.training for each in module.modules()}
    try:
        for each in modes:
            each.training = False
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode
