"""Gradients, and the forward passes that keep the pre-activations or add LoRA."""

import torch

from ..device import Gpu
from ..dispatch.calls import LayerCall, LogitsCall, MatmulCall, RouteCall
from .experts import empty_kept, keeps, layer, layer_gradients
from .matmul import grouped_mm, matmul_gradients
from .projection import Gradients
from .routing import logits_gradients, route_gradients


def gradients(
    call: LayerCall | MatmulCall | RouteCall | LogitsCall,
    wanted: list[torch.Tensor],
    upstream: torch.Tensor,
    kept: list[torch.Tensor],
    gpu: Gpu | None,
) -> list[torch.Tensor]:
    """The gradient of each of the call's `wanted` tensors, laid out as `empty_like` would."""
    if upstream.shape[0] == 0:
        return [torch.zeros_like(tensor) for tensor in wanted]
    found: Gradients = dict.fromkeys(wanted)
    if isinstance(call, LayerCall):
        layer_gradients(call, upstream, kept, found, gpu)
    elif isinstance(call, MatmulCall):
        matmul_gradients(call, upstream, found, gpu)
    elif isinstance(call, LogitsCall):
        logits_gradients(call, upstream, found, gpu)
    else:
        route_gradients(call, None, upstream, found, gpu)
    return [_like(tensor, found[tensor]) for tensor in wanted]


def _like(tensor: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor:
    if gradient is None:
        raise NotImplementedError(
            f"A {tensor.dtype} tensor of shape {list(tensor.shape)} requires a gradient, but codes and their "
            "scales have none: detach them, or call requires_grad_(False) on them"
        )
    if gradient.shape != tensor.shape:
        gradient = gradient.view(tensor.shape)
    if gradient.dtype == tensor.dtype and gradient.stride() == tensor.stride() and _is_dense(tensor):
        return gradient
    return torch.empty_like(tensor).copy_(gradient)


def _is_dense(tensor: torch.Tensor) -> bool:
    """If so, `empty_like` keeps its strides."""
    return tensor.is_contiguous() or (tensor.ndim > 1 and tensor.mT.is_contiguous())
