"""From a block's linear layers, under whichever names, to `Experts` with contiguous rows on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..convert.sharding import Share, cut, held_experts, join
from ..formats import STORED
from ..formats.parts import OUTPUTS
from ..weights import Experts, Placement, Weight, projections
from .architectures import Architecture
from .block import MoeBlock, StoredLinear
from .quantization import fuse_gate_up

SHARED = ("shared_experts", "shared_expert")
ROUTED = ("experts.", "input_linear.", "output_linear.")  # how the names of their tensors begin
_GATE, _UP, _DOWN = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
_STACKED_GATE_UP = ("experts.gate_up_proj", "experts.up_proj", "input_linear")
_STACKED_DOWN = ("experts.down_proj", "output_linear")


def read_routed(block: MoeBlock, architecture: Architecture, count: int, hidden: int, share: Share | None) -> Experts:
    """No more is held in memory than the result and one expert."""
    if block.find_linear(*_STACKED_GATE_UP, *_STACKED_DOWN):
        whole = _read_stacks(block, architecture, hidden)
        return join([whole if share is None else cut(whole, share)], block.device)
    modules, placement = [f"experts.{expert}" for expert in range(count)], Placement(total=count)
    if share is None:
        return stack_experts(map(_fused, _read_each(block, architecture, modules)), count, block.device)
    if share.split == "intermediate":
        each = _read_each(block, architecture, modules)
        return stack_experts((cut(replace(expert, placement=placement), share) for expert in each), count, block.device)
    held = held_experts(share, count)
    block.skip(modules[: held.start] + modules[held.stop :])
    routed = stack_experts(
        map(_fused, _read_each(block, architecture, modules[held])), len(modules[held]), block.device
    )
    return replace(routed, placement=replace(placement, offset=held.start, adds_shared=share.rank == 0))


def each_routed(block: MoeBlock, architecture: Architecture, count: int, hidden: int) -> Iterator[Experts]:
    """One expert at a time, with gate and up in one weight, and perhaps as views of the file."""
    if block.find_linear(*_STACKED_GATE_UP, *_STACKED_DOWN):
        whole = _read_stacks(block, architecture, hidden)
        yield from (whole.map(partial(one_expert, number=number)) for number in range(whole.num_experts))
    else:
        for expert in _read_each(block, architecture, [f"experts.{number}" for number in range(count)]):
            yield replace(expert, gate_up=fuse_in_one(*expert.gate_up)) if isinstance(expert.gate_up, tuple) else expert
    block.check_all_read(ROUTED)


def one_expert(weight: Weight, number: int) -> Weight:
    return weight.map(lambda tensor: tensor[number : number + 1])


def fuse_in_one(gate: Weight, up: Weight) -> Weight:
    """Blocks shrink until one ends with the gate."""
    rows = gate.shape[1]
    finer = (each.with_parts(STORED[each.format].cut(each.parts, OUTPUTS, slice(0, rows), rows)) for each in (gate, up))
    fused = fuse_gate_up(*finer)
    assert isinstance(fused, Weight)
    return fused


def read_shared(block: MoeBlock, architecture: Architecture) -> Experts | None:
    module = next((name for name in SHARED if block.find_linear(*(f"{name}.{linear}" for linear in _DOWN))), None)
    if architecture.shared is False or (architecture.shared is None and module is None):
        return None
    module = module or SHARED[architecture.shared_gate]
    (shared,) = _read_each(block, architecture._replace(weight_on="output"), [module])
    return join([_fused(shared)], block.device)


def _read_stacks(block: MoeBlock, architecture: Architecture, hidden: int) -> Experts:
    modules = block.require_linear(*_STACKED_GATE_UP), block.require_linear(*_STACKED_DOWN)
    gate_up, down = map(block.stored_shape, modules)
    # Only the shapes tell, as transformers and quantisers transpose these models' stacks and keep their names.
    transpose = architecture.input_major and down[2:] == (hidden,) and len(gate_up) == 3 and gate_up[1] <= hidden
    linears = {module: block.linear(module, transpose=transpose) for module in modules}
    return _as_experts(block, architecture, "experts", linears)


def _read_each(block: MoeBlock, architecture: Architecture, modules: Sequence[str]) -> Iterator[Experts]:
    """Each module is one expert, and must be stored as the first is."""
    first: dict[str, StoredLinear] = {}
    spellings: list[tuple[str, ...]] = [_UP, _DOWN] if architecture.layout == "up" else [_GATE, _UP, _DOWN]
    if block.find_linear(f"{modules[0]}.gate_up_proj"):
        spellings = [("gate_up_proj",), _DOWN]
    for module in modules:
        names = [block.require_linear(*(f"{module}.{name}" for name in each)) for each in spellings]
        linears = {name: block.linear(name) for name in names}
        first = first or linears
        for name, model in zip(linears, first, strict=True):
            if (got := _describe(linears[name])) != (expected := _describe(first[model])):
                raise block.error(name, f"expected {expected}, as {model} is, got {got}")
        yield _as_experts(block, architecture, module, linears)


def _as_experts(block: MoeBlock, architecture: Architecture, module: str, linears: dict[str, StoredLinear]) -> Experts:
    *before, down = linears.values()
    if before[0].scheme != before[-1].scheme or before[0].weight.format != down.weight.format:
        got = ", ".join(f"{name.rpartition('.')[2]} is {linear.scheme}" for name, linear in linears.items())
        raise block.error(module, f"two formats within one expert are not supported: {got}")
    for name, linear in linears.items():
        if architecture.biases and linear.weight.bias is None:
            raise block.error(f"{name}_bias", "no such tensor")
    if len(before) == 2 and (got := _describe(before[1])) != (expected := _describe(before[0])):
        gate, up, _ = linears
        raise block.error(up, f"expected {expected}, as {gate} is, got {got}")
    try:
        return Experts(
            before[0].weight if len(before) == 1 else (before[0].weight, before[1].weight),
            down.weight,
            activation=architecture.activation,
            layout=architecture.layout if len(before) == 1 else "gate_up",
            weight_on=architecture.weight_on,
        )
    except (ValueError, TypeError) as error:
        raise block.error(module, error) from error


def _describe(linear: StoredLinear) -> str:
    tensors = (f"{name} {each.dtype} {list(each.shape[1:])}" for name, each in linear.weight.tensors().items())
    return f"{linear.scheme} ({', '.join(tensors)})"


def _fused(expert: Experts) -> Experts:
    return replace(expert, gate_up=fuse_gate_up(*expert.gate_up)) if isinstance(expert.gate_up, tuple) else expert


def stack_experts(experts: Iterator[Experts], count: int, device: torch.device) -> Experts:
    """Each goes to its place as it comes. The result has the first one's options."""

    def room(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty(count, *tensor.shape[1:], device=device)

    stacked = None
    for index, expert in enumerate(experts):
        stacked = stacked or expert.map(lambda weight: weight.map(room))
        for whole, part in zip(projections(stacked), projections(expert), strict=True):
            for place, tensor in zip(whole.tensors().values(), part.tensors().values(), strict=True):
                place[index] = tensor[0]
    assert stacked is not None
    return stacked
