"""vLLM's `moe_align_block_size`."""

import torch
import torch.nn.functional as F

from ...backends.torch import plan
from ...device import gpu_of
from ...errors import bad_value, check_int, check_tensor
from ...routing import MAX_EXPERTS
from ...schedule import padded_rows
from ...tracing import is_observed, refuse_jit_trace
from ...weights import Placement

__all__ = ["moe_align_block_size"]

_INTEGERS = (torch.int32, torch.uint32, torch.int64, torch.int16)
_MAX_ROWS = 2**30


def moe_align_block_size(
    topk_ids: torch.Tensor,
    block_size: int,
    num_experts: int,
    expert_map: torch.Tensor | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sorts routes by expert, in route order within one, and pads each expert's routes to whole blocks.

    Args:
        topk_ids: [T, K]. Ids outside [0, num_experts) are dropped.
        block_size: rows per block.
        num_experts: of the router, held here or not.
        expert_map: [num_experts], each expert's local index, or -1 if it is held elsewhere.
        pad_sorted_ids: make the length of `sorted_token_ids` a multiple of `block_size`.
        ignore_invalid_experts: drop the routes of experts held elsewhere, instead of marking their blocks with -1.

    Returns:
        `sorted_token_ids`, whose padding is T * K; `expert_ids`, one per block and -1 past the last in use; and
        `num_tokens_post_padded` [1], the rows in use. All are int32.
    """
    refuse_jit_trace()
    check_tensor("topk_ids", topk_ids, ("T", "K"), _INTEGERS)
    check_int("block_size", block_size, 1)
    check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (num_experts,), (torch.int32, torch.int64), topk_ids.device)
    if topk_ids.shape[1] > MAX_EXPERTS:
        raise bad_value("topk_ids", f"at most {MAX_EXPERTS} experts per token", topk_ids.shape[1])

    routes = topk_ids.numel()
    size = padded_rows(routes, num_experts, block_size, pad_sorted_ids)
    if size > _MAX_ROWS:
        raise bad_value("topk_ids", f"at most {_MAX_ROWS} routes, with their padding", size)
    map_before, map_after = (expert_map, None) if ignore_invalid_experts else (None, expert_map)
    gpu = gpu_of(topk_ids.device)
    if gpu is None or routes == 0 or is_observed([topk_ids] if expert_map is None else [topk_ids, expert_map]):
        return _align_plainly(topk_ids, block_size, num_experts, size, map_before, map_after)
    from ...backends.common.replay import replay
    from . import kernels

    with torch.cuda.device(topk_ids.device.index):
        return replay(
            kernels.align, topk_ids, block_size, num_experts, bool(pad_sorted_ids), map_before, map_after, gpu
        )


def _align_plainly(
    ids: torch.Tensor,
    block_size: int,
    num_experts: int,
    size: int,
    map_before: torch.Tensor | None,
    map_after: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    order = plan(ids, num_experts, None if map_before is None else Placement(map=map_before), None)
    starts = F.pad(((order.offsets.diff() + block_size - 1) // block_size).cumsum(0), (1, 0))
    place = torch.arange(size, device=ids.device)
    owner = torch.searchsorted(starts, place // block_size, right=True) - 1  # num_experts, past the last block in use
    expert = owner.clamp(max=num_experts - 1)
    row = order.offsets[expert] + place - starts[expert] * block_size
    filled = row < order.offsets[expert + 1]
    sorted_ids = order.routes[row.where(filled, 0)].where(filled, ids.numel())
    names = (expert if map_after is None else map_after[expert]).where(owner < num_experts, -1)
    return sorted_ids, names[::block_size].int().contiguous(), (starts[-1:] * block_size).int()
