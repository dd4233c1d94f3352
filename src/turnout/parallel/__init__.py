"""One layer over several ranks of `torch.distributed`. Each rank holds a share of the experts."""

from typing import Any

import torch

from .. import functional
from ..convert.sharding import Share, shard
from ..routing import Gating, Router, Routing
from ..weights import Experts
from .groups import Group
from .layer import run

__all__ = ["Share", "apply_experts", "moe", "shard"]


def moe(
    x: torch.Tensor,
    logits: torch.Tensor,
    router: Router,
    experts: Experts,
    *,
    group: Group | None = None,
    exchange: str = "all_reduce",
    check: bool = True,
    choice_bias: torch.Tensor | None = None,
    expert_ids: torch.Tensor | None = None,
    expert_scale: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """`turnout.moe` over the ranks of `group`. The other arguments are as in `apply_experts`."""
    gating = Gating(logits, router, choice_bias, expert_ids, expert_scale)
    return run(_arguments(x, gating, experts, options), group, exchange, check)


def apply_experts(
    x: torch.Tensor,
    routing: Routing,
    experts: Experts,
    *,
    group: Group | None = None,
    exchange: str = "all_reduce",
    check: bool = True,
    **options: Any,
) -> torch.Tensor:
    """`turnout.apply_experts` over the ranks of `group`. All of them must call it, and all or none its backward pass.

    Args:
        experts: this rank's share. Every rank holds the whole shared expert, and it is added once.
        group: a process group, or a `DeviceMesh` of one dimension. By default, all ranks.
        exchange: with "all_reduce", every rank has the same tokens and gets the same result. With
            "all_to_all", each has tokens of its own, and sends them to their experts.
        check: the hosts first compare their calls, and all raise if one is bad or they differ. With "all_reduce",
            which alone can do without, that covers the tokens' values. After a group's first call no host waits for
            its GPU: values that differ there make the result NaN, and a later call raises.
        options: those of `turnout.apply_experts`.
    """
    return run(_arguments(x, routing, experts, options), group, exchange, check)


_DEFAULTS = functional.apply_experts.__kwdefaults__ or {}


def _arguments(x: torch.Tensor, routing: Routing | Gating, experts: Experts, options: dict[str, Any]) -> dict[str, Any]:
    return {**_DEFAULTS, **options, "x": x, "routing": routing, "experts": experts}
