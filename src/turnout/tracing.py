"""Whether PyTorch is watching. A kernel that is launched directly is invisible to it, and reads memory as it lies."""

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def needs_op(tensors: list[torch.Tensor]) -> bool:
    """True if work on them must go through PyTorch's dispatcher, which also resolves a lazy negation."""
    return torch.compiler.is_compiling() or tensors[0].is_meta or is_observed(tensors)


def is_observed(tensors: list[torch.Tensor]) -> bool:
    """The cases in which, unlike under `torch.compile`, a direct launch would go wrong without a word."""
    if is_in_torch_dispatch_mode() or has_dual_level() or torch.jit.is_tracing():
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_neg():
            return True
    return torch._C._are_functorch_transforms_active()


def have_addresses(tensors: list[torch.Tensor]) -> bool:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return all([type(tensor) in _PLAIN and not tensor.is_meta for tensor in tensors])


def has_dual_level() -> bool:
    return forward_ad._current_level >= 0


def refuse_jit_trace() -> None:
    """Call it first, since under this tracer sizes are tensors."""
    if torch.jit.is_tracing():
        raise NotImplementedError("torch.jit.trace cannot record Turnout's kernels; use torch.export or torch.compile")
