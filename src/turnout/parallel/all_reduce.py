"""Every rank has every token. Each applies its share, and one all-reduce adds the results."""

from typing import Any

import torch
import torch.distributed as dist

from ..dispatch.calls import LayerCall
from ..functional import run_layer
from ..routing import Gating, Routing


def own_part(call: LayerCall, group: dist.ProcessGroup) -> torch.Tensor:
    """This rank's term of the sum. In the backward pass, the gradients of the inputs that all ranks share are added."""
    routing = call.routing
    if not torch.is_grad_enabled():
        return run_layer(call)
    if isinstance(routing, Gating):
        x, logits, expert_scale = _replicated(group, call.x, routing.logits, routing.expert_scale)
        return run_layer(call._replace(x=x, routing=routing._replace(logits=logits, expert_scale=expert_scale)))
    x, weights = _replicated(group, call.x, routing.weights)
    return run_layer(call._replace(x=x, routing=Routing(routing.expert_ids, weights)))


def add_parts(part: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """In place. Every rank's loss is the same function of the sum, so the gradient passes through as it is."""
    _all_reduce(part, group)
    return part


def _replicated(group: dist.ProcessGroup, *tensors: torch.Tensor | None) -> list[Any]:
    needy = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    wrapped = iter(_AddGradients.apply(group, *needy) if needy else ())
    return [next(wrapped) if tensor is not None and tensor.requires_grad else tensor for tensor in tensors]


class _AddGradients(torch.autograd.Function):
    """One node for all the tensors, so that their collectives come in the same order on every rank."""

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.group = group
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        sums = [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]
        for tensor in sums:
            _all_reduce(tensor, ctx.group)
        return None, *sums


def _all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    if tensor.numel():
        dist.all_reduce(tensor.detach(), group=group)
