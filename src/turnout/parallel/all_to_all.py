"""Each rank has its own tokens. A token goes once to every rank that holds one of its experts, and a row comes back."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..dispatch.calls import LayerCall
from ..functional import route, run_layer
from ..routing import Gating, Routing
from .groups import is_fake


def routed_sum(call: LayerCall, runs: list[tuple[int, int]], group: dist.ProcessGroup) -> torch.Tensor:
    """The sum over each of this rank's tokens' experts, in fp32. `runs` has the experts that each rank holds."""
    routing = call.routing
    if isinstance(routing, Gating):
        choice = {name: getattr(routing, name) for name in ("choice_bias", "expert_ids", "expert_scale")}
        routing = route(
            routing.logits, routing.router, batch_invariant=call.batch_invariant, backend=call.backend, **choice
        )
    ids = routing.expert_ids.long().clamp(-1, call.experts.total_experts).int()
    traffic = _plan_traffic(ids, runs, group)

    x, x_scale, their_ids, weights = _Dispatch.apply(traffic, call.x, call.x_scale, ids, routing.weights)
    arrived = call._replace(x=x, x_scale=x_scale, routing=Routing(their_ids, weights), status=None)
    total = _Combine.apply(traffic, run_layer(arrived))
    if call.status is None:
        return total
    invalid = ((ids < 0) | (ids == call.experts.total_experts)).any(1, keepdim=True)
    call.status.masked_fill_(invalid.any(), 1)
    return total.masked_fill(invalid, torch.nan)


class _Traffic(NamedTuple):
    """`send` and `collect` are each other's transpose, so each is the other's backward pass.

    Both run as autograd nodes there too: a cut in the graph would drop second derivatives without a word.
    """

    group: dist.ProcessGroup
    token_count: int
    tokens: torch.Tensor  # those for rank 0 in order, then those for rank 1, ...
    sent: list[int]
    received: list[int]

    def send(self, rows: torch.Tensor) -> torch.Tensor:
        """From a row for each token here, to the rows that this rank's experts need."""
        if rows.itemsize == 1:  # not every backend indexes or sends FP8
            return _exchange(rows.view(torch.uint8)[self.tokens], self.sent, self.received, self.group).view(rows.dtype)
        return _exchange(rows.index_select(0, self.tokens), self.sent, self.received, self.group)

    def collect(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the rows to where they came from, and adds each token's in fp32, in ascending rank."""
        returned = _exchange(rows, self.received, self.sent, self.group)
        total = rows.new_zeros(self.token_count, rows.shape[1], dtype=torch.float32)
        for tokens, part in zip(self.tokens.split(self.sent), returned.split(self.sent), strict=True):
            if len(tokens):
                total.index_add_(0, tokens, part.float())  # no token comes twice, so the atomics cannot race
        return total


def _exchange(rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> torch.Tensor:
    rows = rows.contiguous()
    # A fake group moves nothing, so there each rank sends back what it was sent.
    arriving = rows.clone() if is_fake(group) else rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arriving, rows, received, sent, group=group)
    return arriving


def _plan_traffic(ids: torch.Tensor, runs: list[tuple[int, int]], group: dist.ProcessGroup) -> _Traffic:
    starts, stops = torch.tensor(runs, dtype=ids.dtype, device=ids.device).T[..., None, None]
    wanted = ((ids >= starts) & (ids < stops)).any(2)  # [ranks, T]
    outgoing, one_each = wanted.sum(1), [1] * len(runs)
    incoming = _exchange(outgoing, one_each, one_each, group)
    sent, received = torch.stack((outgoing, incoming)).tolist()
    return _Traffic(group, len(ids), wanted.nonzero()[:, 1], sent, received)


class _Dispatch(torch.autograd.Function):
    """One node for all the tensors, so that their collectives come in the same order on every rank."""

    @staticmethod
    def forward(ctx: Any, traffic: _Traffic, *tensors: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.traffic = traffic
        arrived = tuple(None if rows is None else traffic.send(rows) for rows in tensors)
        pairs = zip(arrived, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(rows for rows, needed in pairs if rows is not None and not needed))
        return arrived

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(gradients, ctx.needs_input_grad[1:], strict=True)
        return None, *(_Combine.apply(ctx.traffic, rows).to(rows.dtype) if needed else None for rows, needed in pairs)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traffic: _Traffic, rows: torch.Tensor) -> torch.Tensor:
        ctx.traffic, ctx.dtype = traffic, rows.dtype
        return traffic.collect(rows)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, _Dispatch.apply(ctx.traffic, gradient.to(ctx.dtype))[0]
