"""Expert parallelism for a model: the routed experts are sharded as FSDP2 would, and tokens travel in their place."""

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..errors import bad_value, check_type
from .attachments import refuse_losing_changes
from .distributed import is_distributed
from .distributed_patches import patch_distributed
from .experts import ExpertsModule
from .moe import MoE
from .names import TENSOR_NAMES


def shard_experts(model: torch.nn.Module, mesh: DeviceMesh) -> set[torch.nn.Parameter]:
    """Leaves each rank with its run of the routed experts of every `MoE` in `model`, as `DTensor`s.

    Their gradients are averaged over the mesh, as FSDP2 averages the others. Every rank must then call every layer,
    with tokens of its own, and run its backward pass.

    Args:
        mesh: as `fully_shard` takes it. Of two dimensions, the first replicates and the second shards.

    Returns:
        The new parameters, to be passed to each `fully_shard` as `ignored_params`.
    """
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    check_type("model", model, torch.nn.Module)
    check_type("mesh", mesh, DeviceMesh)
    if mesh.ndim > 2:
        raise bad_value("mesh", "one or two dimensions", mesh.ndim)
    layers = {each.experts: path for path, each in model.named_modules() if isinstance(each, MoE)}
    if not layers:
        raise bad_value("model", "one with a MoE", f"a {type(model).__name__} with none")
    for experts, path in layers.items():
        _check_shardable(model, experts, f"{path}.experts".lstrip("."), mesh.shape[-1])

    patch_distributed()
    placements, sharded = [*[Replicate()] * (mesh.ndim - 1), Shard(0)], set()
    for experts in layers:
        for owner, name, whole in _routed_parameters(experts):
            shard = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
            sharded.add(parameter := torch.nn.Parameter(shard, whole.requires_grad))
            setattr(owner, name, parameter)
        experts.is_parallel = True
    return sharded


def _check_shardable(model: torch.nn.Module, experts: ExpertsModule, path: str, ranks: int) -> None:
    check_type(path, experts, ExpertsModule)
    if is_distributed(model, experts):
        raise bad_value(
            path, "experts that are not distributed yet: call this once, before fully_shard", "some that are"
        )
    refuse_losing_changes(experts, f"{path}.")
    if experts.as_experts().placement is not None:
        raise bad_value(path, "all of a layer's experts", "a share, with a placement")
    if experts.num_experts % ranks:
        raise bad_value("mesh", f"a last dimension that divides the {experts.num_experts} experts of {path}", ranks)


def _routed_parameters(experts: ExpertsModule) -> list[tuple[torch.nn.Module, str, torch.nn.Parameter]]:
    """With the modules that hold them, and their names there."""
    found = [(experts, name, each) for name, each in experts.named_parameters(recurse=False) if name in TENSOR_NAMES]
    factors = getattr(experts, "adapter", {}).values()
    return [*found, *((owner, name, each) for owner in factors for name, each in owner.named_parameters())]
