"""Reading one rank's share of the routed experts, without holding the others' in memory."""

from dataclasses import replace

from ..convert.sharding import Share, cut, held_experts, join
from ..weights import Experts, Placement, Weight
from .architectures import Architecture
from .block import Block
from .projections import Projections, as_experts, expert_modules, is_stacked, read_modules, read_stacked


def read_share(
    block: Block, architecture: Architecture, count: int, share: Share, shared: Projections | None
) -> Experts:
    modules = expert_modules(count)
    if is_stacked(block, architecture):
        whole = as_experts(block, architecture, read_stacked(block, architecture, block.view), None)
        routed = join([cut(whole, share)], block.device)
    elif share.split == "experts":
        held = held_experts(share, count)
        block.skip(modules[: held.start] + modules[held.stop :])
        routed = as_experts(block, architecture, read_modules(block, architecture, modules[held]), None)
        routed = replace(routed, placement=Placement(total=count, offset=held.start, adds_shared=share.rank == 0))
    else:
        each = _view_each(block, architecture, modules)
        placement = Placement(total=count)
        routed = join([cut(replace(expert, placement=placement), share) for expert in each], block.device)
    try:
        return replace(routed, shared=shared and Experts(*shared, activation=architecture.activation))
    except (ValueError, TypeError) as error:
        raise block.error("experts", error) from error


def _view_each(block: Block, architecture: Architecture, modules: list[str]) -> list[Experts]:
    views = [read_modules(block, architecture, [module], view=True) for module in modules]
    for module, view in zip(modules, views, strict=True):
        if _kinds(view) != _kinds(views[0]):
            raise block.error(module, f"expected {_kinds(views[0])}, as {modules[0]} has, got {_kinds(view)}")
    return [as_experts(block, architecture, view, None) for view in views]


def _kinds(projections: Projections) -> str:
    assert not isinstance(projections.gate_up, Weight)
    weights = *projections.gate_up, projections.down
    return ", ".join(f"{w.data.dtype} {list(w.shape[1:])}{'' if w.bias is None else ' with bias'}" for w in weights)
