"""Humming's GEMMs and activation, between vLLM's routing and its sum.

`fp8_group` rounds the activations beside 4-bit weights to FP8, with a scale for so many values, or for a token if 0.
"""

import json
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from harness import DEVICE
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from layers import Batch, Forward, Layer
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_unpermute

from turnout import Activation, Weight
from turnout.weights import projections

from .routes import Routes
from .tensors import empty, encoding, packed_zero_points, scale_of_each_expert


def _applies(layer: Layer, fp8_group: int | None) -> bool:
    return layer.experts.down.is_quantized and (fp8_group is None or layer.precision == "fp8")


def _likely_rows(layer: Layer, tokens: int) -> int:
    return -(-tokens * layer.router.top_k * layer.experts.num_experts // layer.experts.total_experts)


@cache  # both kinds of GEMM read one copy
def _repacked(weight: Weight, fp8_group: int | None) -> HummingLayer:
    tensors = {"weight_scale": weight.scale, "bias": weight.bias}
    match encoding(weight):
        case "fp8_block":
            stored, fp8_group = {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128}, 128
        case "fp8_channel":
            stored, fp8_group = {"dtype": "float8e4m3"}, 0
        case "mxfp4":
            stored = {"quant_method": "mxfp4"}
        case "nvfp4":
            stored = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
            tensors["weight_scale_2"] = scale_of_each_expert(weight)
        case "int4":
            stored = {"dtype": "uint4", "group_size": weight.block[1], "has_zero_point": weight.zero_point is not None}
            tensors["zero_point"] = packed_zero_points(weight, torch.int32)
    experts, outputs, inputs = weight.shape
    with DEVICE:
        module = HummingLayer(
            shape_n=outputs,
            shape_k=inputs,
            weight_config=stored,
            input_config=None if fp8_group is None else {"dtype": "float8e4m3", "group_size": fp8_group},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=experts,
            has_bias=weight.bias is not None,
            torch_dtype=torch.bfloat16,
        )
    tensors["weight"] = weight.data.view(module.weight.dtype)
    module.load_from_tensors({name: tensor for name, tensor in tensors.items() if tensor is not None})
    module.transform()
    return module


class _Gemm:
    """One projection of every expert, with the tiles that Humming's own heuristics choose."""

    def __init__(self, layer: Layer, weight: Weight, kind: str, fp8_group: int | None) -> None:
        module, self._outputs = _repacked(weight, fp8_group), weight.shape[1]
        table = get_heuristics_config(module.humming_config, gemm_type=kind)
        self._tiles = {  # only those that this run needs, as Humming compiles all that it is given
            rows: next(tile for above, up_to, tile in table if above < rows <= up_to)
            for rows in sorted(_likely_rows(layer, tokens) for tokens in layer.token_counts)
        }
        ranges = [(above, up_to, self._tiles[up_to]) for above, up_to in pairwise((0, *self._tiles))]
        self._run = partial(module, compute_config=json.dumps({"gemm_type": kind}), tuning_config=json.dumps(ranges))
        self._process = partial(may_process_input, module.humming_config)

    def inputs(self, x: torch.Tensor, **options: Any) -> tuple[Any, Any]:
        """Rows and scales as this GEMM takes them, after the activation if one is given."""
        rows, group_scales, token_scales = self._process(x, **options)
        return rows, token_scales if group_scales is None else group_scales

    def tile_height(self, rows: int) -> int:
        return self._tiles[rows]["block_shape"][0]

    def __call__(self, x: torch.Tensor, x_scale: torch.Tensor | None, routes: int, **options: Any) -> torch.Tensor:
        product = empty(routes, self._outputs)
        self._run(x, input_scale=x_scale, outputs=product, **options)
        return product


def _gate(activation: Activation) -> dict[str, str]:
    """Humming compiles its activation from a CUDA expression of the gate `a` and the up value `b`."""
    gate, up, limit = "a", "b", activation.limit
    if limit is not None:
        gate, up = f"fminf(a, {limit}f)", f"fminf(fmaxf(b, -{limit}f), {limit}f)"
    if activation.name == "gpt_oss":
        code = f"{gate} / (1.0f + __expf(-{activation.alpha}f * {gate})) * ({up} + 1.0f)"
        return {"activation_type": "binary_interleaved", "activation_impl": code}
    return {"activation_type": "binary_split", "activation_impl": f"{gate} / (1.0f + __expf(-{gate})) * {up}"}


def indexed(layer: Layer, fp8_group: int | None = None) -> Forward | None:
    """The GEMMs gather and scatter rows themselves."""
    if not _applies(layer, fp8_group):
        return None
    first, second = (_Gemm(layer, weight, "indexed", fp8_group) for weight in projections(layer.experts))
    routes, gate = Routes(layer), _gate(layer.experts.activation)

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        likely_rows = _likely_rows(layer, len(ids))

        @cache  # GEMMs with tiles of one height share a sort
        def schedule(height: int) -> dict[str, Any]:
            order, owners, padded = moe_align_block_size(
                ids, height, routes.total, routes.expert_map, ignore_invalid_experts=True
            )
            return {"sorted_ids": order, "expert_ids": owners, "num_tokens_padded": padded}

        sizes = {"routes": ids.numel(), "valid_shape_m": likely_rows}
        x = (batch.x, batch.x_scale) if layer.fp8_input else first.inputs(batch.x)
        for_first, for_second = (sizes | schedule(gemm.tile_height(likely_rows)) for gemm in (first, second))
        gate_up = first(*x, top_k=layer.router.top_k, **for_first)
        parts = second(*second.inputs(gate_up, **gate), **for_second).unflatten(0, ids.shape)
        return moe_fused_mul_sum(parts, weights, empty(batch.x.shape), ids, routes.expert_map)

    return forward


def grouped(layer: Layer, fp8_group: int | None = None) -> Forward | None:
    """The GEMMs take rows that are sorted by expert."""
    if not _applies(layer, fp8_group):
        return None
    first, second = (_Gemm(layer, weight, "grouped_contiguous", fp8_group) for weight in projections(layer.experts))
    routes, gate = Routes(layer), _gate(layer.experts.activation)

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        likely_rows, out = _likely_rows(layer, len(ids)), empty(batch.x.shape)
        x, x_scale = (batch.x, batch.x_scale) if layer.fp8_input else first.inputs(batch.x)
        x, x_scale, starts, places = routes.sort(x, x_scale, ids)
        schedule = {"routes": ids.numel(), "valid_shape_m": likely_rows, "expert_layout": starts}
        hidden = second.inputs(first(x, x_scale, **schedule), num_valid_tokens=starts[-1:], **gate)
        moe_unpermute(out, second(*hidden, **schedule), weights, places, starts)
        return out

    return forward
