"""What differs for vLLM 0.26, and for later releases whose modular kernel cannot yet be joined from outside."""

from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import RoutedExperts

from ...formats.mxfp4 import GROUP
from ...routing import Routing
from ...weights import Weight, gate_and_up
from . import coverage
from .method import TurnoutMethod

# How the others store their weights has changed between releases, and with the kernel that vLLM chose.
_METHODS = "UnquantizedFusedMoEMethod", "Fp8MoEMethod", "GptOssMxfp4MoEMethod", "Mxfp4MoEMethod"


class OlderMethod(TurnoutMethod):
    """Without a modular kernel, vLLM's runner gathers and scatters the tokens of data-parallel ranks itself."""

    STORAGES = {name: coverage.STORAGES[name] for name in _METHODS}  # noqa: RUF012
    EXCHANGES = ("allgather_reducescatter",)

    maybe_make_prepare_finalize = staticmethod(lambda **_: None)

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels need one."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.turnout_parameters.recipe.down.can_be_prepared and not self.turnout_parameters.is_converted:
            _clear_padding(self)
        super().process_weights_after_loading(layer)

    def apply(
        self, layer: RoutedExperts, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """The other arguments concern the shared expert, which vLLM's runner computes."""
        is_gathered = self.moe.dp_size > 1 or self.moe.is_sequence_parallel  # the mask is of this rank's rows only
        if envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available() and not is_gathered:
            padding = get_forward_context().is_padding
            topk_ids = topk_ids if padding is None else topk_ids.masked_fill(padding[: len(x), None], -1)
        most = self.moe.max_num_tokens * self.moe.dp_size
        return self.run_turnout(x, Routing(topk_ids, topk_weights), max_tokens=most, expert_map=layer.expert_map)


def _clear_padding(method: TurnoutMethod) -> None:
    """vLLM starts with zeros around MXFP4 weights, but reloads into memory that it does not initialise."""
    moe, experts, layer = method.moe, method.turnout_parameters.as_loaded(), method.turnout_parameters.layer
    hidden, intermediate = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    if experts.layout == "interleaved":  # gpt-oss's loader gives ranks whole groups, and the last one what is left
        each = intermediate + -intermediate % GROUP
        intermediate = max(0, min(each, moe.intermediate_size - moe.tp_rank * each))
    for weight, first, step in filter(None, gate_and_up(experts)):
        rows = slice(first + step * intermediate, first + step * experts.intermediate_size, step)
        _clear(weight, getattr(layer, "w13_bias", None), rows, hidden)
    _clear(experts.down, getattr(layer, "w2_bias", None), slice(hidden, None), intermediate)


def _clear(weight: Weight, bias: torch.Tensor | None, rows: slice, inputs: int) -> None:
    assert weight.scale is not None
    weight.data[..., inputs // 2 :] = 0
    weight.scale[..., -(-inputs // GROUP) :] = 0
    for tensor in (weight.data, weight.scale, bias):
        if tensor is not None:
            tensor[:, rows] = 0
