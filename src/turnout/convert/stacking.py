"""Putting weights together: experts into one stack, and gate and up into one weight."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from ..formats import STORED
from ..formats.parts import OUTPUTS
from ..weights import Experts, Weight, projections, with_projections


def stack_experts(parts: Iterable[Experts], count: int, device: torch.device) -> Experts:
    """A contiguous copy of the parts' `count` routed experts, with the first part's options.

    Each part is copied as it comes, so an iterator need hold only one. Tensors require a gradient if the first's do.
    """

    def allocate(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty(count, *tensor.shape[1:], device=device).requires_grad_(tensor.requires_grad)

    stacked, start = None, 0
    for part in parts:
        stacked = stacked or with_projections(part, [weight.map(allocate) for weight in projections(part)])
        for whole, weight in zip(projections(stacked), projections(part), strict=True):
            for place, tensor in zip(whole.tensors().values(), weight.tensors().values(), strict=True):
                place.detach()[start : start + len(tensor)] = tensor.detach()
        start += part.num_experts
    assert stacked is not None and start == count
    return stacked


def copy_to(experts: Experts, device: torch.device) -> Experts:
    return stack_experts([experts], experts.num_experts, device)


def one_expert(weight: Weight, number: int) -> Weight:
    return weight.map(lambda tensor: tensor[number : number + 1])


def fuse_gate_up(gate: Weight, up: Weight | None = None) -> Weight:
    """One weight with gate's rows and then up's, if those are apart. Blocks shrink until one ends with the gate."""
    if up is None:
        return gate
    rows = gate.shape[1]
    if _ends_inside_a_block(gate):
        gate, up = (w.with_parts(STORED[w.format].cut(w.parts, OUTPUTS, slice(0, rows), rows)) for w in (gate, up))
    ups = iter(up.tensors().values())
    return gate.map(lambda tensor: torch.cat((tensor, next(ups)), 1))


def fused(experts: Experts, *, keep_blocks: bool = False) -> Experts:
    """With gate and up in one weight. With `keep_blocks`, they stay a pair where that would shrink their blocks."""
    if not isinstance(experts.gate_up, tuple) or (keep_blocks and _ends_inside_a_block(experts.gate_up[0])):
        return experts
    return replace(experts, gate_up=fuse_gate_up(*experts.gate_up))


def _ends_inside_a_block(weight: Weight) -> bool:
    return weight.block is not None and weight.shape[1] % weight.block[0] != 0
