"""The same values at other strides. What lies between them is NaN, or all ones, so reading it shows."""

from dataclasses import replace

import torch

from turnout.weights import projections


def laid_out(tensor, layout, gap=0):
    """`layout` is "aligned" or "transposed", or else "odd" or "stepped", which start one element into their storage.

    Triton specialises on whether a stride is 1, a multiple of 16 or neither. No size changes that, and nor does `gap`.
    """
    if layout == "transposed" and tensor.ndim > 1:
        return laid_out(tensor.mT, "aligned", gap).mT
    aligned = layout in ("aligned", "transposed")
    strides, reach = [], 3 if layout == "stepped" else 1
    for size in reversed(tensor.shape):
        strides.insert(0, reach)
        reach *= size
        reach = reach + -reach % 16 + 16 * gap if aligned else (reach + 2 * gap + 1) | 1
    storage = torch.full(((reach + 1) * tensor.itemsize,), 255, dtype=torch.uint8, device=tensor.device)
    return _copy(tensor, storage.view(tensor.dtype).as_strided(tensor.shape, strides, 0 if aligned else 1))


def with_tensors(experts, data, others):
    """Applies one function to each weight's data, and another to its scales, its bias and its LoRA."""

    def convert(weight):
        return weight.map(lambda tensor: (data if tensor is weight.data else others)(tensor))

    *first, down = map(convert, projections(experts))
    return replace(experts, gate_up=first[0] if len(first) == 1 else tuple(first), down=down)


class FarApart:
    """Copies tensors into one huge buffer, so that the last index of an axis lies 2^31 elements from the first.

    Strides are whole pages, and each tensor has its own part of every page. Nothing else of the buffer is touched.
    """

    PAGE = 2**20

    def __init__(self, device):
        self.buffer, self.used = torch.empty(2**33 + 2**30, dtype=torch.uint8, device=device), 0

    def __call__(self, tensor, axis):
        moved = tensor.movedim(min(axis, tensor.ndim - 1), 0)
        page, part = self.PAGE // tensor.itemsize, moved[0].contiguous()
        stride = -(-(2**31) // (max(len(moved) - 1, 1) * page)) * page
        start, self.used = self.used, self.used + part.nbytes + -part.nbytes % 256
        assert self.used <= self.PAGE
        far = self.buffer.view(tensor.dtype).as_strided(moved.shape, (stride, *part.stride()), start // tensor.itemsize)
        return _copy(moved, far).movedim(0, min(axis, tensor.ndim - 1)).detach()


def _copy(source, target):
    """As signed integers, since PyTorch has few kernels for FP8 and uint32."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[source.itemsize]
    target.view(bits).copy_(source.detach().view(bits))
    return target
