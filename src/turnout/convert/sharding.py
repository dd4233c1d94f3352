"""Cutting a layer's experts into the shares of several ranks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import gcd, lcm
from operator import attrgetter
from typing import Any

import torch

from ..errors import bad_value, check_choice, check_int, check_type
from ..formats.mxfp4 import GROUP
from ..formats.mxfp4_packed import GRANULE
from ..weights import Experts, Placement, Weight, gate_and_up, projections
from .prepare import pack, unprepare


@dataclass(frozen=True)
class Share:
    """The part of a layer that rank `rank` of `ranks` holds.

    Args:
        split: "experts" gives each rank a run of whole experts, and "intermediate" gives it some of every expert's
            intermediate channels (tensor parallelism).
        even: insist on shares of one size. Otherwise they are cut where the fastest kernels can still read them,
            such as on the edges of FP8 blocks, and lower ranks take what is left over.
    """

    rank: int
    ranks: int
    _: KW_ONLY
    split: str = "experts"
    even: bool = False

    def __post_init__(self) -> None:
        check_int("ranks", self.ranks, 1)
        check_int("rank", self.rank, 0, self.ranks - 1)
        check_choice("split", self.split, ("experts", "intermediate"))
        check_type("even", self.even, bool)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Channels(Placement):
    """Marks a tensor-parallel share. Without it, two ranks that hold the same experts would be adding them twice."""

    channels: tuple[int, int, int]


def held_channels(experts: Experts) -> tuple[int, int, int]:
    """The first intermediate channel held, one past the last, and how many the whole layer has."""
    placement, size = experts.placement, experts.intermediate_size
    return placement.channels if isinstance(placement, _Channels) else (0, size, size)


def shard(experts: Experts, share: Share) -> Experts:
    """One rank's share of the routed experts, in the same format and with exactly the same values.

    Its tensors are copies, and leaves that require a gradient if the originals do. The shared expert is not cut.
    """
    check_type("experts", experts, Experts)
    check_type("share", share, Share)
    if share.split == "intermediate" and experts.down.format == "mxfp4_packed":
        return replace(pack(shard(unprepare(replace(experts, shared=None)), share)), shared=experts.shared)
    return join([cut(experts, share)], experts.down.data.device)


def held_experts(share: Share, count: int) -> slice:
    return _span(share, count, (1,), "experts")


def cut(experts: Experts, share: Share) -> Experts:
    """The share, as views. It always has a placement, which is what tells a share from a whole layer."""
    placement = experts.placement or Placement(total=experts.num_experts)
    if share.split == "intermediate":
        return _cut_channels(experts, share, placement)
    if placement.map is not None:
        raise bad_value("experts", "a run of experts to split", "a placement with a map")
    held = held_experts(share, experts.num_experts)

    def select(weight: Weight) -> Weight:
        scale, bias = _index(weight.scale, held), _index(weight.bias, held)
        lora = weight.lora and replace(weight.lora, a=weight.lora.a[held], b=weight.lora.b[held])
        return replace(weight, data=weight.data[held], scale=scale, bias=bias, lora=lora)

    placement = replace(placement, offset=placement.offset + held.start)
    return _with(experts, [select(weight) for weight in projections(experts)], placement=placement)


def join(parts: Sequence[Experts], device: torch.device) -> Experts:
    """A contiguous copy on `device` of the parts' experts, one after another, with the first part's options."""
    return _with(parts[0], [_join_weights(alike, device) for alike in zip(*map(projections, parts), strict=True)])


def _with(experts: Experts, weights: list[Weight], **changes: Any) -> Experts:
    gate_up = (weights[0], weights[1]) if len(weights) == 3 else weights[0]
    return replace(experts, gate_up=gate_up, down=weights[-1], **changes)


def _span(share: Share, size: int, steps: Sequence[int], what: str) -> slice:
    """Cuts at multiples of the first of `steps` that leaves something for every rank. The last one is a must."""
    ranks, finest = share.ranks, steps[-1]
    if size < ranks * finest or (share.even and size % (ranks * finest)):
        demand = "divide evenly" if share.even else "give something to each"
        unit = f", in groups of {finest}" if finest > 1 else ""
        raise bad_value("share", f"ranks among which the {size} {what} {demand}{unit}", f"{ranks} ranks")
    step = size // ranks if share.even else next(step for step in steps if size > step * (ranks - 1))
    each, spare = divmod(-(-size // step), ranks)
    start, stop = (step * (each * rank + min(rank, spare)) for rank in (share.rank, share.rank + 1))
    return slice(start, min(stop, size))


def _steps(experts: Experts) -> tuple[int, ...]:
    down, up = experts.down, gate_and_up(experts)[1].weight
    if down.format == "mxfp4":
        return (GROUP,) if experts.intermediate_size % GRANULE else (GRANULE, GROUP)
    if down.block is not None and up.block is not None:
        return lcm(up.block[0], down.block[1]), 64, 32, 16, 1
    return 16, 1


def _cut_channels(experts: Experts, share: Share, placement: Placement) -> Experts:
    if experts.rounding is not None:
        expected = f"'experts' with rounding={experts.rounding!r}, which rounds each expert's whole result"
        raise bad_value("share.split", expected, repr(share.split))
    if any(weight.lora for weight in projections(experts)):
        raise NotImplementedError("split='intermediate' is not built for experts with LoRA")
    span = _span(share, experts.intermediate_size, _steps(experts), "intermediate channels")
    before, _, whole = held_channels(experts)
    channels = before + span.start, before + span.stop, whole
    placement = _Channels(total=placement.total, offset=placement.offset, map=placement.map, channels=channels)
    down = _cut_inputs(experts.down, span, with_bias=share.rank == 0)
    gate, up = gate_and_up(experts)
    if gate is None or experts.layout == "interleaved":
        start, stop = up.step * span.start, up.step * span.stop
        return _with(experts, [_cut_outputs(up.weight, start, stop, start), down], placement=placement)
    edges = gcd(gate.first + span.start, up.first + span.start)  # gate and up must end up with one block size
    pair = [_cut_outputs(weight, first + span.start, first + span.stop, edges) for weight, first, _ in (gate, up)]
    return _with(experts, [*pair, down], placement=placement, layout="gate_up")


def _cut_outputs(weight: Weight, start: int, stop: int, edge: int) -> Weight:
    """FP8 blocks shrink until `edge` is on a block's edge."""
    rows = slice(None), slice(start, stop)
    data, bias = weight.data[rows], _index(weight.bias, rows)
    if weight.scale is None or weight.block is None:
        return replace(weight, data=data, scale=_index(weight.scale, rows), bias=bias)
    height, width = weight.block
    finer = gcd(height, edge)
    scale = weight.scale[:, [row // height for row in range(start, stop, finer)]]
    return replace(weight, data=data, scale=scale, bias=bias, block=(finer, width))


def _cut_inputs(weight: Weight, span: slice, *, with_bias: bool) -> Weight:
    start, stop, bias = span.start, span.stop, weight.bias if with_bias else None
    if weight.scale is None:
        return replace(weight, data=weight.data[..., span], bias=bias)
    if weight.block is None:
        data, scale = weight.data[..., start // 2 : stop // 2], weight.scale[..., start // GROUP : stop // GROUP]
        return replace(weight, data=data, scale=scale, bias=bias)
    height, width = weight.block
    finer = gcd(width, start)
    scale = weight.scale[..., [column // width for column in range(start, stop, finer)]]
    return replace(weight, data=weight.data[..., span], scale=scale, bias=bias, block=(height, finer))


def _index(tensor: torch.Tensor | None, index: slice | tuple[slice, slice]) -> torch.Tensor | None:
    return None if tensor is None else tensor[index]


def _join_weights(weights: Sequence[Weight], device: torch.device) -> Weight:
    def joined(field: str) -> torch.Tensor:
        parts = list(map(attrgetter(field), weights))
        sizes = [len(part) for part in parts]
        whole = parts[0].new_empty(sum(sizes), *parts[0].shape[1:], device=device)
        for place, part in zip(whole.split(sizes), parts, strict=True):
            place.copy_(part.detach())
        return whole.requires_grad_(parts[0].requires_grad)

    first = weights[0]
    scale, bias = (None if getattr(first, field) is None else joined(field) for field in ("scale", "bias"))
    lora = first.lora and replace(first.lora, a=joined("lora.a"), b=joined("lora.b"))
    return replace(first, data=joined("data"), scale=scale, bias=bias, lora=lora)
