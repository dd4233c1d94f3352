"""Tensors of which each rank holds a shard, and modules that FSDP or DDP has taken charge of.

`DTensor` and FSDP are slow to import, and nothing is sharded unless someone has imported them.
"""

import gc
import socket
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..weights import Placement
from .names import Tensors

_SLAB = 2**24  # values that are drawn at a time


def is_sharded(tensor: torch.Tensor) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """DeepSpeed ZeRO-3 leaves a parameter empty between calls."""
    return getattr(tensor, "ds_shape", tensor.shape)


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta")


def is_distributed(model: torch.nn.Module, module: torch.nn.Module) -> bool:
    """Whether something has taken charge of this module's parameters, and so would not know of new ones."""
    kinds: Any = torch.nn.parallel.DistributedDataParallel
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds |= fsdp.FSDPModule | fsdp.FullyShardedDataParallel
    in_charge = (each for each in model.modules() if isinstance(each, kinds))
    return any(map(is_sharded, module.parameters())) or any(module in each.modules() for each in in_charge)


def guard_ddp_around(model: torch.nn.Module) -> None:
    """For a model that is about to gain parameters. A DDP that wraps it now will refuse to train those.

    A module does not know what wraps it, and the user may yet wrap it anew, so this cannot raise by itself.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return
    for each in gc.get_objects():
        if issubclass(type(each), torch.nn.parallel.DistributedDataParallel) and model in each.modules():
            each.register_forward_pre_hook(partial(_refuse_new_parameters, set(each.parameters())))


def _refuse_new_parameters(known: set[torch.nn.Parameter], wrapper: torch.nn.Module, _: Any) -> None:
    for name, parameter in wrapper.named_parameters() if torch.is_grad_enabled() else ():
        if parameter.requires_grad and parameter not in known:
            raise RuntimeError(
                f"{name}: was added after DistributedDataParallel wrapped the model, and would differ between the "
                "ranks. Add or load LoRA first, or wrap the model again."
            )


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass alone, some modules are left with gathered copies in the policy's dtype."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gathered(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def on_shards(convert: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    """`convert(tensors)` for a conversion that treats each expert by itself. Each rank converts those that it holds."""
    first: Any = next(iter(tensors.values()))
    if not is_sharded(first):
        return convert(tensors)
    from torch.distributed.tensor import DTensor

    mesh, placements = first.device_mesh, _by_expert(first)
    own = {name: tensor.redistribute(mesh, placements).to_local() for name, tensor in tensors.items()}  # type: ignore
    whole = convert({name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()})
    if len(held := next(iter(own.values()))):
        own = convert(own)
    else:
        own = {name: held.new_empty(0, *each.shape[1:], dtype=each.dtype) for name, each in whole.items()}
    return {
        name: DTensor.from_local(own[name], mesh, placements, shape=each.shape, stride=each.stride())
        for name, each in whole.items()
    }


def sharded_like(tensor: Any, held: Any) -> Any:
    """A whole tensor with its experts sharded as those of `held` are. Anything else is returned as it is."""
    if not is_sharded(held) or not torch.is_tensor(tensor) or is_sharded(tensor) or tensor.ndim == 0:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, held.device_mesh, _by_expert(held), src_data_rank=None)


def _by_expert(tensor: Any) -> list[Any]:
    """Its placements, with no axis sharded but the experts'."""
    from torch.distributed.tensor import Replicate

    return [each if each.is_shard(0) else Replicate() for each in tensor.placements]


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


def write_once(folder: Path, write: Callable[[], None], sources: Iterable[Any]) -> None:
    """Of the ranks that hold shards of `sources`, one writes for each machine and folder, and all share its fate."""
    sharded = next(filter(is_sharded, sources), None)
    if sharded is None:
        return write()
    groups = sharded.device_mesh.get_all_groups()

    def from_all(value: Any) -> list[Any]:
        values = [value]
        for group in groups:
            lists: list[Any] = [None] * group.size()
            dist.all_gather_object(lists, values, group)
            values = [each for part in lists for each in part]
        return values

    place, failure = (socket.gethostname(), str(folder.resolve())), None
    if dist.get_rank() == min(rank for rank, other in from_all((dist.get_rank(), place)) if other == place):
        try:
            write()
        except Exception as error:
            failure = error
    for each in filter(None, [failure, *from_all(failure)]):
        raise each
