"""torchtitan's routed experts on Turnout: pass it `--override turnout.integrations.torchtitan.routed_experts`.

The parameters, their names, their sharding and the exchanges between ranks stay torchtitan's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat
from torchtitan.config import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh, spmd_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from ..activations import Activation
from ..errors import bad_value
from ..functional import apply_experts, grouped_experts
from ..nn.members import has_call_hooks
from ..routing import Routing
from ..weights import Experts, Weight


class TurnoutRoutedExperts(RoutedExperts):
    """It reads the parameters of `w13` and `w2`, and calls neither."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name, linear in ("w13", self.w13), ("w2", self.w2):
            if type(linear) not in (GroupedLinear, GptOssGroupedLinear):
                expected = "a GroupedLinear without quantisation or LoRA, for Turnout's override"
                raise bad_value(name, expected, type(linear).__name__)
        self.activation = _activation_of(self.activation_fn)

    def forward(
        self,
        x_TD: torch.Tensor,
        topk_scores_TK: torch.Tensor,
        topk_expert_ids_TK: torch.Tensor,
        num_local_tokens_per_expert_E: torch.Tensor,
        *,
        padding_mask_T: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """torchtitan finds the arguments' shardings by these names."""
        if spmd_sparse_mesh() is None and self.output_postprocess is None:
            return self._region(self._on_tokens, x_TD, topk_expert_ids_TK, topk_scores_TK)
        rows, counts, metadata = self.token_dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        ends = counts.cumsum(0, dtype=torch.int32)
        with maybe_set_sparse_mesh():
            results = self._region(self._on_sorted_rows, rows, ends)
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(results)
                results = self.output_postprocess(results)
        return self.token_dispatcher.combine(results, metadata, x_TD)

    def _region(self, run: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        """Activation checkpointing treats it as it would `w13`, whose result is all that it keeps."""
        name, recompute = self.w13.remat_region_name("grouped_mm"), self.w13.remat_should_recompute("grouped_mm")
        with spmd.no_typecheck():  # its checker knows no kernel of ours
            result = remat.region(run, name, recompute=recompute)(*tensors)
        if spmd.is_type_checking():
            spmd.assert_type_like(result, tensors[0])
        return result

    def _on_tokens(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return apply_experts(x.bfloat16(), Routing(ids, weights), self._experts(), out_dtype=x.dtype)

    def _on_sorted_rows(self, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return grouped_experts(rows.bfloat16(), self._experts(), ends=ends, out_dtype=rows.dtype)

    def _experts(self) -> Experts:
        w13, w2 = self.w13, self.w2
        for name, linear in ("w13", w13), ("w2", w2):
            if has_call_hooks(linear):
                raise NotImplementedError(
                    f"{name}: has a hook or a pruning mask, but Turnout's override never calls it. Hook the routed "
                    "experts as a whole."
                )
        return Experts(_weight_of(w13), _weight_of(w2), activation=self.activation)


def _weight_of(linear: Any) -> Weight:
    """In bf16, as torchtitan multiplies whatever the parameters are."""
    bias = linear.bias.flatten(1) if isinstance(linear, GptOssGroupedLinear) else None
    return Weight(linear.weight.flatten(1, -2).bfloat16(), bias=bias)


def _activation_of(function: Any) -> Activation:
    if type(function) is SwiGLU:
        return Activation("silu")
    if type(function) is ClampedSwiGLU:
        return Activation("gpt_oss", limit=function.limit, alpha=function.alpha)
    raise bad_value("activation_fn", "SwiGLU or ClampedSwiGLU, for Turnout's override", type(function).__name__)


@override(target=RoutedExperts.Config, exact=True, description="Run the routed experts in Turnout's fused kernels.")
def routed_experts(config: RoutedExperts.Config) -> TurnoutRoutedExperts.Config:
    return derive(config, TurnoutRoutedExperts.Config)
