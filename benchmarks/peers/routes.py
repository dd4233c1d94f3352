"""vLLM's kernels for choosing experts and for sorting rows by expert, which serve its own GEMMs and Humming's."""

from typing import Any

import torch
from harness import DEVICE
from layers import Batch, Layer
from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import MoEPermuteScratch, moe_permute
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk


class Routes:
    def __init__(self, layer: Layer) -> None:
        self.layer, self.total, self.held = layer, layer.experts.total_experts, layer.experts.num_experts
        self.scratch = MoEPermuteScratch(max(layer.token_counts), layer.router.top_k, self.total, self.held, DEVICE)
        self.expert_map = None
        if self.held < self.total:
            self.expert_map = torch.arange(self.total, dtype=torch.int32, device=DEVICE)
            self.expert_map[self.held :] = -1

    def choose(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Weights and ids."""
        router = self.layer.router
        common = batch.x, batch.logits, router.top_k, router.renormalize
        if router.num_groups == 1:
            return fused_topk(*common)[:2]
        groups = router.num_groups, router.top_groups
        return fused_grouped_topk(*common, self.layer.choice_bias, *groups, router.score, router.scale)

    def sort(self, x: torch.Tensor, x_scale: torch.Tensor | None, ids: torch.Tensor) -> tuple[Any, ...]:
        """The sorted rows and scales, where each expert's rows start, and where each route went."""
        rows = x.new_empty(ids.numel(), x.shape[1])
        return moe_permute(x, x_scale, ids, self.total, self.held, self.expert_map, rows, self.scratch)[:4]
