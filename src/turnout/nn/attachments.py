"""What users attach to modules, or cut from them, that a fused kernel would pass over without a word."""

from typing import Any, NamedTuple

import torch

from .members import call_hooks_of, has_call_hooks, parameters_of

ROUTER = "_turnout_router"  # the attribute in which experts that are handed their routing may have a `RouterNote`


class RouterNote(NamedTuple):
    projection: torch.nn.Module  # its weight has a row for each choice
    spare_rows: int  # of those, how many stand for no routed expert


def refuse_hooks(module: torch.nn.Module, name: str, way_out: str) -> None:
    """For a module that is never called. DeepSpeed and accelerate hook every module, only to fetch its tensors."""
    is_replaced = "forward" in module.__dict__ and "_hf_hook" not in module.__dict__
    if is_replaced or (has_call_hooks(module) and not all(map(_is_deepspeeds, call_hooks_of(module)))):
        raise NotImplementedError(
            f"{name}: has a hook, a pruning mask or a forward of its own, but it is part of a fused kernel, and is "
            f"never called. {way_out}"
        )


def _is_deepspeeds(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("deepspeed.")


def is_watched(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    """Whether calling it may do more than the `forward` of that kind does."""
    return has_other_forward(module, kind) or has_call_hooks(module)


def has_other_forward(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    return type(module).forward is not kind.forward or "forward" in module.__dict__


def check_routes(module: torch.nn.Module, count: int, ids: torch.Tensor, weights: torch.Tensor) -> None:
    """Kernels skip a route to an expert that is not among the `count` held, which only expert parallelism means.

    The routes are read only if the router seems to have more choices, since that waits for the device.
    """
    note = module.__dict__.get(ROUTER)
    matrix = None if note is None else parameters_of(note[0]).get("weight")
    choices = module.__dict__.get("num_experts", count) if matrix is None else matrix.shape[0] - note[1]  # type: ignore[index]
    if choices <= count or getattr(module.__dict__.get("config"), "distributed_config", None) is not None:
        return
    message = (
        f"expert_ids: the router chose an expert beyond the {count} that are held. Remove the same experts from the "
        "router, or give the experts a Placement if other ranks hold the rest."
    )
    fits = ((ids < count) | (weights == 0)).all()
    if torch.compiler.is_compiling() or (fits.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(fits, message)
    elif not fits:
        raise ValueError(message)
