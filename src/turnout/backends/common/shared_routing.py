"""The routing that sends every token to the shared expert."""

import triton
import triton.language as tl

from ...routing import Routing
from .launch import launch

_BLOCK = 1024


@triton.jit(do_not_specialize=["tokens"])
def route_to_first(ids: tl.tensor, weights: tl.tensor | None, tokens: tl.tensor, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(ids + token, 0, token < tokens)
    if weights is not None:
        tl.store(weights + token, 1.0, token < tokens)


def fill_shared_routing(routing: Routing, with_weights: bool) -> None:
    tokens, weights = routing.expert_ids.shape[0], routing.weights if with_weights else None
    launch(route_to_first, -(-tokens // _BLOCK), routing.expert_ids, weights, tokens, _BLOCK, num_warps=4)
