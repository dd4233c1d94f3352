"""Shows each module of experts the router beside it, so that it can tell if it has fewer experts than that."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

from ...nn.distributed import whole_shape
from ...nn.lora import plain_path
from ...nn.members import children_of, parameters_of
from ...nn.missing_experts import ROUTER, RouterNote
from .experts import is_hooked
from .replacement import TurnoutExperts, empty_model

_PARTS = ("experts", "gate", "router")


@cache
def watch_routers() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_follow_replacement)


def note_routers(model: PreTrainedModel, is_new: bool = False) -> None:
    """Some routers have further rows, as for shared experts. A new model shows how many, as nobody has cut it down."""
    found = [(path, experts, note) for path, experts, note in _notes(model) if ROUTER not in vars(experts)]
    has_spare_rows = not is_new and any(note.spare_rows for _, _, note in found)
    uncut = {path: note for path, _, note in _notes(empty_model(type(model), model.config))} if has_spare_rows else {}
    for path, experts, note in found:
        vars(experts)[ROUTER] = note._replace(spare_rows=uncut.get(path, note).spare_rows)


def _notes(model: PreTrainedModel) -> Iterator[tuple[str, Any, RouterNote]]:
    """Every row beyond the experts' count is taken to be spare."""
    for path, block in model.named_modules():
        experts, linears = _parts(children_of(block))
        if linears:
            count = whole_shape(experts.down_proj)[0] if is_hooked(experts) else experts.on_meta().num_experts
            yield plain_path(path), experts, RouterNote(linears[-1], len(linears[-1].weight) - count)


def _follow_replacement(block: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    """For a block whose experts or router are exchanged for other modules. A wrapper leaves the note as it is."""
    if name in _PARTS and (note := getattr(children_of(block).get("experts"), ROUTER, None)):
        experts, linears = _parts({**children_of(block), name: module})
        if linears:
            vars(experts)[ROUTER] = note if note.projection in linears else note._replace(projection=linears[-1])


def _parts(children: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """A block's experts and its router's projections, of which there are none unless Turnout can run the experts."""
    experts, router = children.get("experts"), children.get("gate", children.get("router"))
    if experts is None or router is None or not (is_hooked(experts) or isinstance(experts, TurnoutExperts)):
        return experts, []
    return experts, [each for each in router.modules() if getattr(parameters_of(each).get("weight"), "ndim", 0) == 2]
