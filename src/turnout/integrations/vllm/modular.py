"""Turnout inside vLLM's modular kernel, which brings it rows from any all-to-all backend and takes the results back."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    RouterWeightApplication,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from ...routing import Routing
from ..serving.running import LayerRunner
from . import coverage
from .method import TurnoutMethod


class ModularMethod(TurnoutMethod):
    STORAGES = coverage.STORAGES
    EXCHANGES = (
        "allgather_reducescatter",
        "deepep_high_throughput",
        "deepep_low_latency",
        "deepep_v2",
        "flashinfer_all2allv",
        "flashinfer_nvlink_one_sided",
        "flashinfer_nvlink_two_sided",
        "mooncake_ep",
        "nixl_ep",
    )
    moe_kernel: Any

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """Rows travel as they are. Turnout rounds them itself, where that pays."""
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        super().process_weights_after_loading(layer)
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config,
                self.moe,
                TurnoutBatchedKernel if self.moe.activation_format.is_batched else TurnoutKernel,
                layer._expert_routing_tables(),
                prepare_finalize_kwargs={"input_dtype": self.moe.in_dtype},
                experts_kwargs={"run": self.run_turnout},
            )

    def apply(
        self, layer: RoutedExperts, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        codes = getattr(layer, f"w2_{self.turnout_parameters.recipe.down.leaves[0]}")  # only to count the experts
        options = layer.activation, layer.global_num_experts, layer.expert_map, layer.apply_router_weight_on_input
        return self.moe_kernel.apply(x, codes, codes, topk_weights, topk_ids, *options, **shared)


class TurnoutKernel(FusedMoEExpertsModular):
    """Takes rows [T, H] with their routes. A row of padding has the ids -1, and may hold anything."""

    def __init__(self, run: LayerRunner, **options: Any) -> None:
        super().__init__(**options)
        self._run = run

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.PaddedStandard

    # Only vLLM's own choice of a kernel asks these, and `coverage` has decided already.
    _supports_current_device = _supports_no_act_and_mul = _supports_activation = staticmethod(lambda *_: True)
    _supports_quant_scheme = _supports_parallel_config = staticmethod(lambda *_: True)

    def router_weight_application(self) -> RouterWeightApplication:
        return RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: torch.Tensor, w1: torch.Tensor, w2: Any, topk_ids: torch.Tensor) -> tuple[int, ...]:
        return len(w1), a1.shape[-2], self.moe_config.intermediate_size_per_partition, a1.shape[-1], topk_ids.shape[1]

    def workspace_shapes(self, rows: int, intermediate: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        """Turnout has its own scratch, so there is only the output."""
        return (0,), (0,), (rows, hidden)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        **_: Any,
    ) -> None:
        most = self.moe_config.max_num_tokens * self.moe_config.dp_size
        self._run(hidden_states, Routing(topk_ids, topk_weights), max_tokens=most, expert_map=expert_map, out=output)


class TurnoutBatchedKernel(TurnoutKernel):
    """Takes rows [E, capacity, H], and how many of each expert's are real. vLLM weighs and adds the results."""

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts

    def router_weight_application(self) -> RouterWeightApplication:
        return RouterWeightApplication.PREPARE

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows: int, intermediate: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, rows, hidden)

    def apply(self, output: torch.Tensor, hidden_states: torch.Tensor, expert_tokens_meta: Any, **_: Any) -> None:  # type: ignore[override]
        experts, capacity, hidden = hidden_states.shape
        places = torch.arange(max(experts, capacity), dtype=torch.int32, device=output.device)
        is_real = places[:capacity] < expert_tokens_meta.expert_num_tokens[:experts, None]
        ids = places[:experts, None].where(is_real, -1).view(-1, 1)
        routing = Routing(ids, torch.ones_like(ids, dtype=torch.float32))
        most = experts * self.max_num_tokens * self.num_dispatchers
        self._run(hidden_states.flatten(0, 1), routing, max_tokens=most, out=output.view(-1, hidden))


if unknown := TurnoutKernel.__abstractmethods__:
    raise ImportError(f"its modular kernel asks for {', '.join(sorted(unknown))}")
