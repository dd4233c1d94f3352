"""Cutting a layer's experts into the shares of several ranks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import gcd, lcm

from ..errors import bad_value, check_choice, check_int, check_type
from ..formats import PACKED, STORED
from ..formats.parts import INPUTS, OUTPUTS
from ..weights import Experts, Placement, Weight, gate_and_up, projections, with_projections
from .prepare import pack, unprepare
from .stacking import copy_to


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


def held_channels(experts: Experts) -> tuple[int, int, int]:
    """The first intermediate channel held, one past the last, and how many the whole layer has."""
    size = experts.intermediate_size
    return (experts.placement and experts.placement.channels) or (0, size, size)


def shard(experts: Experts, share: Share) -> Experts:
    """One rank's share of the routed experts, in the same format and with exactly the same values.

    Its tensors are copies, and leaves that require a gradient if the originals do. Every share holds the whole
    shared expert, and only the first adds it.
    """
    check_type("experts", experts, Experts)
    check_type("share", share, Share)
    if share.split == "intermediate" and experts.down.format in PACKED:
        return replace(pack(shard(unprepare(replace(experts, shared=None)), share)), shared=experts.shared)
    return copy_to(cut(experts, share), experts.down.data.device)


def held_experts(share: Share, count: int) -> slice:
    return _span(share, count, (1,), "experts")


def cut(experts: Experts, share: Share) -> Experts:
    """The share, as views. It always has a placement, which is what tells a share from a whole layer."""
    placement = experts.placement or Placement(total=experts.num_experts)
    placement = replace(placement, adds_shared=placement.adds_shared and share.rank == 0)
    if share.split == "intermediate":
        return _cut_channels(experts, share, placement)
    if placement.map is not None:
        raise bad_value("experts", "a run of experts to split", "a placement with a map")
    held = held_experts(share, experts.num_experts)
    weights = [weight.map(lambda tensor: tensor[held]) for weight in projections(experts)]
    placement = replace(placement, offset=placement.offset + held.start)
    table = None if experts.activation_table is None else experts.activation_table[held].clone()
    return with_projections(experts, weights, placement=placement, activation_table=table)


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
    """A channel is an input of down, and an output of gate and up."""
    down, up = experts.down, gate_and_up(experts)[1].weight
    best, *finer = STORED[down.format].cut_steps(down.parts, INPUTS)
    return lcm(best, STORED[up.format].cut_steps(up.parts, OUTPUTS)[0]), *finer


def _cut_channels(experts: Experts, share: Share, placement: Placement) -> Experts:
    if experts.rounding is not None:
        expected = f"'experts' with rounding={experts.rounding!r}, which rounds each expert's whole result"
        raise bad_value("share.split", expected, repr(share.split))
    if any(weight.lora for weight in projections(experts)):
        raise NotImplementedError("split='intermediate' is not built for experts with LoRA")
    span = _span(share, experts.intermediate_size, _steps(experts), "intermediate channels")
    before, _, whole = held_channels(experts)
    channels = before + span.start, before + span.stop, whole
    placement = replace(placement, channels=channels)
    down = _cut_inputs(experts.down, span, with_bias=share.rank == 0)
    gate, up = gate_and_up(experts)
    if gate is None or experts.layout == "interleaved":
        start, stop = up.step * span.start, up.step * span.stop
        return with_projections(experts, [_cut_outputs(up.weight, start, stop, start), down], placement=placement)
    edges = gcd(gate.first + span.start, up.first + span.start)  # gate and up must end up with one block size
    pair = [_cut_outputs(weight, first + span.start, first + span.stop, edges) for weight, first, _ in (gate, up)]
    return with_projections(experts, [*pair, down], placement=placement, layout="gate_up")


def _cut_outputs(weight: Weight, start: int, stop: int, edge: int) -> Weight:
    parts = STORED[weight.format].cut(weight.parts, OUTPUTS, slice(start, stop), edge)
    return weight.with_parts(parts, bias=None if weight.bias is None else weight.bias[:, start:stop])


def _cut_inputs(weight: Weight, span: slice, *, with_bias: bool) -> Weight:
    parts = STORED[weight.format].cut(weight.parts, INPUTS, span, span.start)
    return weight.with_parts(parts, bias=weight.bias if with_bias else None)
