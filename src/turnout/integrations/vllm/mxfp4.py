"""vLLM's MXFP4 parameters are padded to the sizes that `prepare` takes, and replaced by what it gives."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts

from ...convert.prepare import prepare
from ...formats.mxfp4 import GROUP
from ...formats.strips import GRANULE
from ...weights import Experts, Weight, gate_and_up, projections


def padded(size: int) -> int:
    return size + -size % GRANULE


def is_repacked(layer: RoutedExperts) -> bool:
    """A reload puts back parameters that have vLLM's own three axes."""
    return layer.w2_weight.ndim > 3


def repack(layer: RoutedExperts, loaded: Experts) -> None:
    _clear_padding(loaded, layer.moe_config)
    prepared = prepare(loaded)
    if prepared is loaded:
        return
    for stem, weight in zip(("w13", "w2"), projections(prepared), strict=True):
        for leaf, tensor in (("weight", weight.data), ("weight_scale", weight.scale)):
            assert tensor is not None
            parameter = torch.nn.Parameter(tensor, requires_grad=False)
            vars(parameter)["weight_loader"] = _guard(layer)
            setattr(layer, f"{stem}_{leaf}", parameter)


def _clear_padding(experts: Experts, moe: FusedMoEConfig) -> None:
    """vLLM starts with zeros there, but reloads into memory that it does not initialise."""
    hidden, intermediate = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    if experts.layout == "interleaved":  # gpt-oss's loader gives ranks whole groups, and the last one what is left
        each = intermediate + -intermediate % GROUP
        intermediate = max(0, min(each, moe.intermediate_size - moe.tp_rank * each))
    for weight, first, step in filter(None, gate_and_up(experts)):
        _clear(weight, slice(first + step * intermediate, first + step * experts.intermediate_size, step), hidden)
    _clear(experts.down, slice(hidden, None), intermediate)


def _clear(weight: Weight, rows: slice, inputs: int) -> None:
    assert weight.scale is not None
    weight.data[..., inputs // 2 :] = 0
    weight.scale[..., -(-inputs // GROUP) :] = 0
    for tensor in (weight.data, weight.scale, weight.bias):
        if tensor is not None:
            tensor[:, rows] = 0


def _guard(layer: RoutedExperts) -> Callable[..., bool]:
    def weight_loader(
        param: object, loaded_weight: object, weight_name: str, shard_id: str, expert_id: int | None, **_: Any
    ) -> bool:
        # A reload repacks once this rank's experts are in, and those of other ranks may still be to come.
        if expert_id is not None and layer.expert_map_manager.map_global_to_local(expert_id) == -1:
            return False
        raise RuntimeError(
            "Turnout has repacked this layer's MXFP4 weights, so a checkpoint's tensors cannot be copied straight in. "
            "Update them through vLLM's reload_weights, or between initialize_layerwise_reload and "
            "finalize_layerwise_reload."
        )

    return weight_loader
