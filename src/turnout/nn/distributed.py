"""Modules under FSDP2 and DDP: parameters that must not be cast, and tensors of which each rank holds a shard.

PyTorch's FSDP takes a second to import, so that waits until it is needed.
"""

import socket
import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from ..errors import bad_value
from .distributed_state import watch_state_dicts
from .hosts import HOSTS
from .pinned import PinnedDtypes

Tensors = dict[str, torch.Tensor]
_FP8 = (torch.float8_e4m3fn, torch.float8_e8m0fnu)


@cache
def spare_pinned_dtypes() -> None:
    """Lets codes, scales and zero points pass through FSDP2 and DDP as they are. Neither has an option for that."""
    if dist.is_available():
        _watch_fsdp()
        _watch_ddp()
        watch_state_dicts()


def _watch_ddp() -> None:
    """It begins by broadcasting every parameter, and gloo takes FP8 only as bytes."""
    from torch.distributed import utils

    broadcast = utils._sync_params_and_buffers

    @wraps(broadcast)
    def as_bytes(process_group: Any, module_states: list[torch.Tensor], *args: Any, **options: Any) -> None:
        states = [each.view(torch.uint8) if each.dtype in _FP8 else each for each in module_states]
        broadcast(process_group, states, *args, **options)

    utils._sync_params_and_buffers = as_bytes


def _watch_fsdp() -> None:
    """It cannot shard integers, and a policy casts every parameter."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    def is_pinned(parameter: FSDPParam) -> bool:
        module, name = parameter._module_info.module, parameter._module_info.param_name
        return module.pins(name) if isinstance(module, PinnedDtypes) else any(host.pins(module, name) for host in HOSTS)

    def taking_integers(method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def wrapped(parameter: FSDPParam, *args: Any, **options: Any) -> None:
            if not is_pinned(parameter):
                return method(parameter, *args, **options)
            with _IntegersStayFrozen():
                return method(parameter, *args, **options)

        return wrapped

    init_shard = FSDPParam._init_sharded_param

    @wraps(init_shard)
    def leave_parallel_experts(parameter: FSDPParam, whole: Any, *args: Any, **options: Any) -> None:
        """It would take them for tensor-parallel ones, whose ranks have the same tokens."""
        if is_sharded(whole) and getattr(parameter._module_info.module, "is_parallel", False):
            raise bad_value("ignored_params", "what `shard_experts` returned", "a set without those parameters")
        init_shard(parameter, whole, *args, **options)

    FSDPParam._init_sharded_param = leave_parallel_experts  # type: ignore[method-assign, assignment]
    init_dtypes = FSDPParam.init_dtype_attrs

    @wraps(init_dtypes)
    def keep_dtype(parameter: FSDPParam, *args: Any, **options: Any) -> None:
        init_dtypes(parameter, *args, **options)
        if is_pinned(parameter):
            parameter.param_dtype = None

    FSDPParam.init_dtype_attrs = keep_dtype  # type: ignore[method-assign, assignment]
    for name in ("_init_sharded_param", "to_sharded_post_forward"):
        setattr(FSDPParam, name, taking_integers(getattr(FSDPParam, name)))


class _IntegersStayFrozen(TorchFunctionMode):
    """FSDP2 makes each shard a parameter that requires a gradient, and only then freezes it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


def is_sharded(tensor: torch.Tensor) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def is_distributed(model: torch.nn.Module, module: torch.nn.Module) -> bool:
    """Whether something has taken charge of this module's parameters, and so would not know of new ones."""
    kinds: Any = torch.nn.parallel.DistributedDataParallel
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        kinds |= fsdp.FSDPModule | fsdp.FullyShardedDataParallel
    in_charge = (each for each in model.modules() if isinstance(each, kinds))
    return any(map(is_sharded, module.parameters())) or any(module in each.modules() for each in in_charge)


def reshard(model: torch.nn.Module) -> None:
    """After a forward pass alone, some modules are left with gathered copies in the policy's dtype."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def gathered(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def on_shards(convert: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    """`convert(tensors)` for a conversion that treats each expert by itself. Each rank converts those that it holds."""
    first: Any = next(iter(tensors.values()))
    if not is_sharded(first):
        return convert(tensors)
    from torch.distributed.tensor import DTensor, Replicate

    mesh, placements = first.device_mesh, [each if each.is_shard(0) else Replicate() for each in first.placements]
    local = {name: tensor.redistribute(mesh, placements).to_local() for name, tensor in tensors.items()}  # type: ignore
    whole = convert({name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()})
    if len(held := next(iter(local.values()))):
        local = convert(local)
    else:
        local = {name: held.new_empty(0, *each.shape[1:], dtype=each.dtype) for name, each in whole.items()}
    return {
        name: DTensor.from_local(local[name], mesh, placements, shape=each.shape, stride=each.stride())
        for name, each in whole.items()
    }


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
