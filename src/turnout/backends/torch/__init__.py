"""Plain PyTorch in fp32, on any device. It reads expert counts on the host, so a GPU uses it only when asked to."""

from collections.abc import Callable
from typing import Any

from ...routing import Routing
from ...stale import check_records
from .. import Layer, Matmul
from .layer import forward, scratch_bytes
from .logits import logits, project, projection_bytes
from .matmul import grouped_mm
from .routing import route, route_by_token
from .sorting import plan


def decline(work: Layer | Matmul) -> str | None:
    return None


def fill_shared_routing(routing: Routing, with_weights: bool) -> None:
    routing.expert_ids.zero_()
    if with_weights:
        routing.weights.fill_(1)


def replay(function: Callable[..., Any], /, *args: Any) -> Any:
    """There are no launches to make a script of."""
    check_records(args)
    return function(*args)
