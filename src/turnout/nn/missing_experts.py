"""Catches a route to an expert that was removed from a module, and not from its router."""

from typing import NamedTuple

import torch

from .members import parameters_of

ROUTER = "_turnout_router"  # the attribute in which experts that are handed their routing may have a `RouterNote`


class RouterNote(NamedTuple):
    projection: torch.nn.Module  # its weight has a row for each choice
    spare_rows: int  # of those, how many stand for no routed expert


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
