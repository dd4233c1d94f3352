"""Eager decoding is bound by the host, and there building and checking our records costs more than the launches.

So for a module of two dense matrices, with nothing for autograd to record, that work is replayed with the launches.
"""

from typing import Any

import torch

from ...device import Gpu, gpu_of
from ...dispatch import autocast, checks, execute
from ...dispatch.calls import LayerCall
from ...dispatch.selection import backend
from ...nn.members import children_of, parameters_of
from ...routing import Routing
from ...tracing import needs_op
from ...weights import Experts
from .activation_probe import GateForm, activation_of
from .experts import read_gate


def run_directly(module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor | None:
    """None if the call has to go the usual way."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or autocast.is_on():
        return None
    held = parameters_of(module)
    if module.has_bias or "down_proj_scale_inv" in held or "adapter" in children_of(module):
        return None
    tensors: list[Any] = [x, ids, weights, held.get("gate_up_proj"), held.get("down_proj")]
    if needs_op(tensors):  # as it is for a matrix that is missing
        return None
    device = x.device
    for tensor in tensors:
        if tensor.device != device:
            return None
    gpu = gpu_of(device)
    if gpu is None or device.index != torch.cuda.current_device():
        return None
    return backend("triton").replay(layer, read_gate(module), module.is_transposed, gpu, *tensors)


def layer(gate: GateForm, is_transposed: bool, gpu: Gpu | None, *tensors: torch.Tensor) -> torch.Tensor:
    x, ids, weights, *matrices = tensors
    gate_up, down = (each.mT if is_transposed else each for each in matrices)
    experts = Experts(gate_up, down, activation=activation_of(gate), layout=gate[0])
    call = LayerCall(x, None, Routing(ids, weights), experts, None, None, x.dtype, "fast", False, None, None, None)
    checks.check_layer(call)
    return execute.layer(call, gpu)
