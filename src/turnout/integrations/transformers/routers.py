"""Shows each module of experts the router beside it, so that it can tell if it has fewer experts than that."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from ...nn.adapters import plain_path
from ...nn.attachments import ROUTER, RouterNote
from ...nn.holder import whole_shape
from ...nn.members import parameters_of
from .experts import is_hooked
from .replacement import TurnoutExperts
from .replacing import empty_model


def note_routers(model: PreTrainedModel, is_new: bool = False) -> None:
    """Some routers have further rows, as for shared experts. A new model shows how many, as nobody has cut it down."""
    found = {path: rest for path, *rest in _routed_experts(model) if ROUTER not in vars(rest[0])}
    spare = {path: rows for path, (_, _, rows) in found.items()}
    if not is_new and any(spare.values()):
        spare = {path: rows for path, _, _, rows in _routed_experts(empty_model(type(model), model.config))}
    for path, (experts, projection, _) in found.items():
        vars(experts)[ROUTER] = RouterNote(projection, spare.get(path, 0))


def _routed_experts(model: PreTrainedModel) -> Iterator[tuple[str, Any, Any, int]]:
    """Each with its path, its router's last projection, and how many more rows that has than there are experts."""
    for path, block in model.named_modules():
        parts: dict[str, Any] = dict(block.named_children())
        experts, router = parts.get("experts"), parts.get("gate", parts.get("router"))
        if experts is None or router is None or not (is_hooked(experts) or isinstance(experts, TurnoutExperts)):
            continue
        linears = [each for each in router.modules() if getattr(parameters_of(each).get("weight"), "ndim", 0) == 2]
        if linears:
            count = whole_shape(experts.down_proj)[0] if is_hooked(experts) else experts.on_meta().num_experts
            yield plain_path(path), experts, linears[-1], len(linears[-1].weight) - count
