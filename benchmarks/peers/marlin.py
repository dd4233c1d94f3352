"""Marlin, as vLLM ships it. Activations stay in bf16: on Hopper, vLLM refuses to round them to FP8 for it."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from harness import DEVICE
from layers import Batch, Forward, Layer
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8
from vllm.scalar_type import scalar_types

from turnout import Weight
from turnout.weights import projections

from .routes import Routes
from .tensors import encoding, packed_zero_points, scale_of_each_expert

Arguments = dict[str, Any]  # of `fused_marlin_moe`


def marlin(layer: Layer) -> Forward | None:
    experts = layer.experts
    repack = {"mxfp4": _mxfp4, "nvfp4": _nvfp4, "int4": _int4, "fp8_channel": _fp8}.get(encoding(experts.down))
    if layer.is_on_ampere and encoding(experts.down) == "fp8_block":  # elsewhere vLLM multiplies these in FP8
        repack = _fp8
    if repack is None:
        return None
    routes = Routes(layer)
    options = {"bias1": None, "bias2": None, "moe_sum": _sum} | repack(*projections(experts))
    options |= {"global_num_experts": routes.total, "expert_map": routes.expert_map}
    options["workspace"] = marlin_utils.marlin_make_workspace_new(DEVICE, 4)
    if experts.activation.name == "gpt_oss":
        options["activation"] = MoEActivation.SWIGLUOAI
    else:
        options["clamp_limit"] = experts.activation.limit
    more_hidden = 16 * options["w1"].shape[1] - experts.hidden_size  # its tiles are 16 inputs deep

    def forward(batch: Batch) -> torch.Tensor:
        x = F.pad(batch.x, (0, more_hidden)) if more_hidden else batch.x
        weights, ids = routes.choose(batch)
        return fused_marlin_moe(x, topk_weights=weights, topk_ids=ids, **options)[:, : experts.hidden_size]

    return forward


def _sum(parts: torch.Tensor, out: torch.Tensor, ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    """vLLM's layer passes its own kernel, where the function alone would call `torch.sum`."""
    ops.moe_sum(parts, out, None if expert_map is None else ids, expert_map)
    return out


def _module(first: Weight) -> SimpleNamespace:
    """What the functions that repack read from vLLM's layer."""
    experts, outputs, inputs = first.shape
    sizes = {"num_experts": experts, "hidden_size": inputs, "intermediate_size_per_partition": outputs // 2}
    return SimpleNamespace(params_dtype=torch.bfloat16, orig_dtype=torch.bfloat16, w13_weight=first.data, **sizes)


def _named(names: str, tensors: tuple[torch.Tensor, ...]) -> Arguments:
    return dict(zip(names.split(), tensors, strict=True))


def _mxfp4(first: Weight, second: Weight) -> Arguments:
    more_hidden, more_intermediate = -second.shape[1] % 256, -second.shape[2] % 128
    first, second = _pad(first, 2 * more_intermediate, more_hidden), _pad(second, more_hidden, more_intermediate)
    stored = (getattr(weight, part) for part in ("data", "scale", "bias") for weight in (first, second))
    packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(_module(first), *stored)
    return _named("w1 w2 w1_scale w2_scale bias1 bias2", packed) | {"quant_type_id": scalar_types.float4_e2m1f.id}


def _pad(weight: Weight, outputs: int, inputs: int) -> Weight:
    """Adds zeros at the ends of an MXFP4 weight. With more outputs, gate and up rows must be interleaved."""
    assert weight.scale is not None
    scale = F.pad(weight.scale, (0, inputs // 32, 0, outputs), value=int(weight.scale.min()))
    bias = None if weight.bias is None else F.pad(weight.bias, (0, outputs))
    return Weight(F.pad(weight.data, (0, inputs // 2, 0, outputs)), "mxfp4", scale=scale, bias=bias)


def _nvfp4(first: Weight, second: Weight) -> Arguments:
    stored = (part for weight in (first, second) for part in (weight.data, weight.scale, scale_of_each_expert(weight)))
    packed = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(_module(first), *stored, is_act_and_mul=True)
    names = "w1 w1_scale global_scale1 w2 w2_scale global_scale2"
    return _named(names, packed) | {"quant_type_id": scalar_types.float4_e2m1f.id}


def _fp8(first: Weight, second: Weight) -> Arguments:
    stored = first.data, second.data, first.scale, second.scale
    module = _module(first)
    module.weight_block_size = first.block if encoding(first) == "fp8_block" else None
    packed = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(module, *stored)
    return _named("w1 w2 w1_scale w2_scale", packed) | {"quant_type_id": scalar_types.float8_e4m3fn.id}


def _int4(first: Weight, second: Weight) -> Arguments:
    """By way of GPTQ's layout, in which outputs are the last axis."""
    found: Arguments = {"quant_type_id": (scalar_types.uint4b8 if first.zero_point is None else scalar_types.uint4).id}
    for name, weight in ("w1", first), ("w2", second):
        (experts, outputs, inputs), group = weight.shape, weight.block[1]
        codes, scale = weight.data.view(torch.int32).mT.contiguous(), weight.scale.mT.contiguous()
        no_reordering = codes.new_empty(experts, 0)
        found[name] = ops.gptq_marlin_moe_repack(codes, no_reordering, inputs, outputs, num_bits=4)
        found[f"{name}_scale"] = marlin_utils.marlin_moe_permute_scales(scale, inputs, outputs, group)
        if (zeros := packed_zero_points(weight, torch.int32)) is not None:
            sizes = {"size_k": inputs // group, "size_n": outputs, "num_bits": 4}
            found[f"{name}_zeros"] = marlin_utils.moe_packed_to_marlin_zero_points(zeros.mT.contiguous(), **sizes)
    return found
