"""This rank's part of a `DTensor`: computing with it, and drawing new values for it."""

from typing import Any

import torch
import torch.distributed as dist

from ..weights import Placement
from .distributed import is_sharded

_SLAB = 2**24  # values that are drawn at a time


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def expert_group(tensor: Any) -> dist.ProcessGroup:
    """The ranks that hold a sharded tensor's experts between them."""
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def placement_of(tensor: torch.Tensor) -> Placement:
    group, total = expert_group(tensor), tensor.shape[0]
    return Placement(total=total, offset=total // group.size() * group.rank(), adds_shared=group.rank() == 0)


def own_experts(tensor: Any) -> torch.Tensor:
    """This rank's. Their gradient is that of the mean of all ranks' losses."""
    return _Averaged.apply(tensor.to_local(), tensor.device_mesh)


class _Averaged(torch.autograd.Function):
    """The gradient that arrives is a sum over the tokens of one group of ranks."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, mesh: Any) -> torch.Tensor:
        ctx.mesh = mesh
        return own.view_as(own)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        mean = gradient.contiguous() / ctx.mesh.size()
        for replicas in ctx.mesh.get_all_groups()[:-1]:
            dist.all_reduce(mean, group=replicas)
        return mean, None


@torch.no_grad()
def draw_uniform(tensor: Any, bound: float) -> torch.Tensor:
    """Fills it from the device's generator, with the same values however it is sharded.

    Every rank draws all of them, a slab at a time. Left to `DTensor`, CPU ranks with one seed would get equal experts.
    """
    own, corner = local(tensor), (0,) * tensor.ndim
    if own.is_meta:
        return tensor
    if is_sharded(tensor):
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        corner = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
    rows, *others = tensor.shape
    across = [slice(start, start + size) for start, size in zip(corner[1:], own.shape[1:], strict=True)]
    step = max(_SLAB * rows // tensor.numel(), 1)
    for first in range(0, rows, step):
        slab = own.new_empty(min(step, rows - first), *others).uniform_(-bound, bound)
        start, stop = max(first, corner[0]), min(first + step, corner[0] + len(own))
        if start < stop and own.numel():
            own[start - corner[0] : stop - corner[0]] = slab[start - first : stop - first, *across]
    return tensor
