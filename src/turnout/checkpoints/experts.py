"""From a block's linear layers, under whichever names, to `Experts` with contiguous rows on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..convert.sharding import Share, cut, held_experts
from ..convert.stacking import copy_to, fused, one_expert, stack_experts
from ..weights import Experts, Placement
from .architectures import Architecture
from .block import MoeBlock, StoredLinear

_SHARED = ("shared_experts", "shared_expert")
ROUTED = ("experts.", "input_linear.", "output_linear.")  # how the names of their tensors begin
_GATE, _UP, _DOWN = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
_STACKED_GATE_UP = ("experts.gate_up_proj", "experts.up_proj", "input_linear")
_STACKED_DOWN = ("experts.down_proj", "output_linear")


def read_routed(block: MoeBlock, architecture: Architecture, count: int, hidden: int, share: Share | None) -> Experts:
    """No more is held in memory than the result and one expert."""
    if block.find_linear(*_STACKED_GATE_UP, *_STACKED_DOWN):
        whole = _read_stacks(block, architecture, hidden)
        return copy_to(whole if share is None else cut(whole, share), block.device)
    modules, placement = [f"experts.{expert}" for expert in range(count)], Placement(total=count)
    if share is not None and share.split == "intermediate":
        each = _read_each(block, architecture, modules)
        return stack_experts((cut(replace(expert, placement=placement), share) for expert in each), count, block.device)
    held = slice(0, count) if share is None else held_experts(share, count)
    block.skip(modules[: held.start] + modules[held.stop :])
    each = _read_each(block, architecture, modules[held])
    routed = stack_experts((fused(expert, keep_blocks=True) for expert in each), held.stop - held.start, block.device)
    if share is None:
        return routed
    return replace(routed, placement=replace(placement, offset=held.start, adds_shared=share.rank == 0))


def each_routed(block: MoeBlock, architecture: Architecture, count: int, hidden: int) -> Iterator[Experts]:
    """One expert at a time, with gate and up in one weight, and perhaps as views of the file."""
    if block.find_linear(*_STACKED_GATE_UP, *_STACKED_DOWN):
        whole = _read_stacks(block, architecture, hidden)
        yield from (whole.map(partial(one_expert, number=number)) for number in range(whole.num_experts))
    else:
        yield from map(fused, _read_each(block, architecture, [f"experts.{number}" for number in range(count)]))
    block.check_all_read(ROUTED)


def read_shared(block: MoeBlock, architecture: Architecture) -> Experts | None:
    module = next((name for name in _SHARED if block.find_linear(*(f"{name}.{linear}" for linear in _DOWN))), None)
    if architecture.shared is False or (architecture.shared is None and module is None):
        return None
    if module is None:  # it is missing, and the error should give the name that this architecture has for it
        module = "shared_expert" if architecture.shared_gate else "shared_experts"
    (shared,) = _read_each(block, architecture._replace(weight_on="output"), [module])
    return copy_to(fused(shared, keep_blocks=True), block.device)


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
