"""SonicMoE's inference steps after the router's product. QuACK takes minutes to search for tiles, so they are given."""

from functools import partial

import torch
from layers import Batch, Forward, Layer
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm_gated, gemm_tuned
from sonicmoe.functional import TC_Softmax_Topk_Router_Function, TC_topk_router_metadata_triton
from sonicmoe.functional.forward import _router_forward

from turnout.formats.strips import interleave
from turnout.weights import projections

from .tensors import empty

_tile = partial(
    GemmConfig, tile_m=128, tile_n=256, pingpong=False, cluster_m=2, cluster_n=1, is_dynamic_persistent=False
)
_BETTER_TILES = {  # by step, hidden size and tokens: the best of up to six tried on an H100, where not the usual one
    ("gate_up", 2048, 1024): _tile(cluster_m=1),
    ("down", 2048, 1024): _tile(cluster_m=1, cluster_n=2),
    ("down", 2048, 4096): _tile(tile_n=192, pingpong=True),
    ("down", 2048, 16384): _tile(cluster_m=1, cluster_n=2),
    ("down", 4096, 1024): _tile(tile_n=208, pingpong=True, cluster_m=1, cluster_n=2),
}
_FEWEST_TOKENS_TRIED = 1024  # smaller batches take its tiles: the usual one pairs two tiles of an expert's rows


def sonic(layer: Layer) -> Forward | None:
    first, second = projections(layer.experts)
    if first.is_quantized:
        return None
    gate_up, down = interleave(first.data).mT, second.data.mT
    (experts, hidden, intermediate), top_k = second.shape, layer.router.top_k

    def forward(batch: Batch) -> torch.Tensor:
        tuned_for = max(len(batch.x), _FEWEST_TOKENS_TRIED)
        tiles = {step: _BETTER_TILES.get((step, hidden, tuned_for), _tile()) for step in ("gate_up", "down")}
        softmax_after_choosing, renormalize = True, False
        weights, ids = TC_Softmax_Topk_Router_Function.apply(
            batch.logits, experts, top_k, softmax_after_choosing, renormalize
        )
        counts, starts = ids.new_empty(experts), ids.new_empty(experts + 1)
        token_of_row, route_of_row, row_of_route = (ids.new_empty(ids.numel()) for _ in range(3))
        TC_topk_router_metadata_triton(ids, experts, counts, starts, token_of_row, route_of_row, row_of_route)

        activated, parts, out = empty(ids.numel(), intermediate), empty(ids.numel(), hidden), empty(batch.x.shape)
        gate = {"activation": "swiglu", "postact_out": activated, "store_preact": False}
        gemm_gated(batch.x, gate_up, cu_seqlens_m=starts, A_idx=token_of_row, config=tiles["gate_up"], **gate)
        gemm_tuned.fn(activated, down, parts, cu_seqlens_m=starts, config=tiles["down"])  # `fn` skips the search
        _router_forward(parts, out, weights.flatten(), row_of_route, None, top_k, hidden, is_varlen_K=False)
        return out

    return forward
