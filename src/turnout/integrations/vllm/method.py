"""Turnout as one of vLLM's MoE methods. vLLM still creates and loads the weights, routes, and talks to other ranks."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from ...dryrun.warmup import warmup
from ...formats import PACKED, packed_name
from ...functional import apply_experts
from ...routing import Routing
from ...weights import Experts, Placement, Weight
from . import mxfp4
from .coverage import NotCovered, Recipe, recipe_for

logger = init_logger("vllm.turnout")  # vLLM prints only the loggers under its own

_warmed_up: set[object] = set()


def choose_method(layer: RoutedExperts, stock: FusedMoEMethodBase) -> FusedMoEMethodBase:
    try:
        recipe = recipe_for(layer, stock)
    except NotCovered as reason:
        logger.warning("%s stays with vLLM: %s", layer.layer_name, reason)
        return stock
    logger.info("%s runs on Turnout, with %s weights", layer.layer_name, recipe.format)
    # vLLM's padding is traced into its compiled graphs, and this is part of the key under which it caches them.
    extras = get_current_vllm_config().additional_config
    if isinstance(extras, dict):
        extras["turnout"] = True
    return TurnoutMethod(stock, recipe)


class TurnoutMethod(FusedMoEMethodBase):
    """Holds no tensor: each call reads the layer's parameters, so it sees whatever has been done to them."""

    supports_eplb = True

    def __init__(self, stock: FusedMoEMethodBase, recipe: Recipe) -> None:
        super().__init__(stock.moe)
        self._stock, self._recipe = stock, recipe
        self._is_padded = packed_name(recipe.format) in PACKED

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
        if self._is_padded:
            return mxfp4.padded(hidden_size), mxfp4.padded(intermediate_size)
        return hidden_size, intermediate_size

    def create_weights(self, *args: Any, **options: Any) -> None:
        self._stock.create_weights(*args, **options)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels need one."""

    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        """Without one, vLLM's runner gathers and scatters the tokens of data-parallel ranks itself."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        experts = self._experts(layer)
        if self._is_padded and not mxfp4.is_repacked(layer):
            mxfp4.repack(layer, experts)

    def apply(
        self, layer: RoutedExperts, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """The other arguments concern the shared expert, which vLLM's runner computes."""
        arguments = x, Routing(self._without_padding(topk_ids), topk_weights), self._experts(layer)
        invariant = bool(envs.VLLM_BATCH_INVARIANT)
        sizes = layer.w2_weight.shape, layer.global_num_experts, topk_ids.shape[1]
        options = x.dtype, self.moe.has_bias, layer.apply_router_weight_on_input, layer.expert_map is None
        kind = self._recipe, sizes, options
        if kind not in _warmed_up and len(x):  # in vLLM's profiling run, so that no request waits for the compiler
            most = self.moe.max_num_tokens * self.moe.dp_size
            warmup(apply_experts, *arguments, batch_invariant=invariant, max_tokens=most, progress=False)
            _warmed_up.add(kind)
        return apply_experts(*arguments, batch_invariant=invariant)

    def _without_padding(self, ids: torch.Tensor) -> torch.Tensor:
        gathered = self.moe.dp_size > 1 or self.moe.is_sequence_parallel  # the mask is of this rank's rows only
        if gathered or not (envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available()):
            return ids
        padding = get_forward_context().is_padding
        return ids if padding is None else ids.masked_fill(padding[: len(ids), None], -1)

    def _experts(self, layer: RoutedExperts) -> Experts:
        format, scale, block, activation, layout = self._recipe
        if mxfp4.is_repacked(layer):
            format = packed_name(format)

        def weight(stem: str) -> Weight:
            scales = getattr(layer, f"{stem}_{scale}") if scale else None
            bias = getattr(layer, f"{stem}_bias") if self.moe.has_bias else None
            return Weight(getattr(layer, f"{stem}_weight"), format, scale=scales, bias=bias, block=block)

        return Experts(
            weight("w13"),
            weight("w2"),
            activation=activation,
            layout=layout,
            weight_on="input" if layer.apply_router_weight_on_input else "output",
            placement=None if layer.expert_map is None else Placement(map=layer.expert_map),
        )
