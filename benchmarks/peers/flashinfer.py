"""FlashInfer's bf16 layer for Hopper, in one tile size. As by default, its down GEMM adds bf16 rows into the output.

It has no router, and its sort and memset need nvcc and a download to build. It is lent Turnout's and PyTorch's.
"""

from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from flashinfer.fused_moe.cute_dsl import sm90_fused_moe
from flashinfer.fused_moe.cute_dsl.sm90_contiguous_gather_grouped_gemm_act_fusion import interleave_up_gate_sm90
from layers import Batch, Forward, Layer

import turnout
from turnout.compat.vllm import moe_align_block_size
from turnout.weights import projections

_TILE = 128, 256
_TACTIC = _TILE[0], (_TILE, 1), (_TILE, (1, 1), False)  # no swizzle, no clusters, and tiles in the usual order


def flashinfer(layer: Layer) -> Forward | None:
    first, second = projections(layer.experts)
    if first.is_quantized:
        return None
    fixed = interleave_up_gate_sm90(first.data), second.data, layer.experts.num_experts, layer.router.top_k

    def forward(batch: Batch) -> torch.Tensor:
        routing = turnout.route(batch.logits, layer.router)
        with patch.multiple(sm90_fused_moe, moe_sort=_sort, moe_output_memset_inplace=torch.Tensor.zero_):
            return sm90_fused_moe.cute_dsl_fused_moe_bf16(
                batch.x, routing.expert_ids, routing.weights, *fixed, tactic=_TACTIC
            )

    return forward


def _sort(token_selected_experts: torch.Tensor, num_experts: int, tile_tokens_dim: int, **_: Any) -> tuple[Any, ...]:
    """As `moe_sort`, but without each route's row, which a down GEMM that adds into the output does not read."""
    ids, height = token_selected_experts, tile_tokens_dim
    route_of_row, owners, rows_in_use = moe_align_block_size(ids, height, num_experts, pad_sorted_ids=True)
    limits, tiles_in_use = torch.empty_like(owners), torch.empty_like(rows_in_use)
    _measure_tiles[(len(owners),)](route_of_row, rows_in_use, limits, tiles_in_use, ids.numel(), height, num_warps=1)
    return owners, limits, None, route_of_row, rows_in_use, tiles_in_use


@triton.jit
def _measure_tiles(
    route_of_row: tl.tensor,
    rows_in_use: tl.tensor,
    limits: tl.tensor,
    tiles_in_use: tl.tensor,
    routes: tl.tensor,
    HEIGHT: tl.constexpr,
) -> None:
    """A tile's limit is its first row of padding, or its end."""
    tile = tl.program_id(0)
    rows = tile * HEIGHT + tl.arange(0, HEIGHT)
    is_padding = tl.load(route_of_row + rows) == routes
    tl.store(limits + tile, tl.min(tl.where(is_padding, rows, (tile + 1) * HEIGHT)))
    tl.store(tiles_in_use, tl.load(rows_in_use) // HEIGHT, mask=tile == 0)
