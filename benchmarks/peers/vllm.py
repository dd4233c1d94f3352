"""The GEMMs that vLLM ships, and PyTorch's, put together as vLLM puts them together."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from harness import DEVICE
from layers import Batch, Forward, Layer
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import config, deep_gemm_utils, fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_unpermute
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils import deep_gemm

from turnout import Weight
from turnout.weights import projections

from .routes import Routes
from .tensors import empty, encoding, packed_zero_points


def vllm_triton(layer: Layer) -> Forward | None:
    first, second = projections(layer.experts)
    if layer.is_on_ampere and first.is_quantized:
        return None
    scales = first.scale, second.scale
    match encoding(first):
        case "dense":
            quantization = None
        case "fp8_block":
            quantization = config.fp8_w8a8_moe_quant_config(*scales, block_shape=list(first.block))
        case "fp8_channel":
            quantization = config.fp8_w8a8_moe_quant_config(*scales, per_act_token_quant=True, per_out_ch_quant=True)
        case "int4":
            zeros = (packed_zero_points(weight, torch.uint8) for weight in (first, second))
            quantization = config.int4_w4a16_moe_quant_config(*scales, *zeros, block_shape=[0, first.block[1]])
        case _:
            return None
    routes = Routes(layer)
    options = {"global_num_experts": routes.total, "expert_map": routes.expert_map, "quant_config": quantization}
    own_file, quantize = fused_moe.get_config_file_name, fused_moe.moe_kernel_quantize_input
    own_depth = fused_moe._ensure_block_size_k_divisible

    def tuned_file(*sizes: Any) -> str:
        """Where vLLM has no tiles tuned for the H100, those for the H200 take the place of its defaults."""
        name = own_file(*sizes)
        shipped = (Path(fused_moe.__file__).parent / "configs" / name).exists()
        return name if shipped else name.replace("H100_80GB_HBM3", "H200")

    def legal_depth(inputs: int, depth: int, group: int) -> int:
        """The INT4 kernel for few tokens takes at most 8 groups in a tile, and vLLM may choose more."""
        return own_depth(inputs, min(depth, 8 * group), group)

    tiles = {"get_config_file_name": tuned_file, "_ensure_block_size_k_divisible": legal_depth}
    if layer.is_on_ampere:  # the GPU keeps its own name, but Hopper's tiles would not fit
        tiles["get_moe_configs"] = lambda *_: None

    def forward(batch: Batch) -> torch.Tensor:
        # The function refuses FP8 rows, so it gets a blank, and the rows where it would have quantised that.
        x = empty(batch.x.shape) if layer.fp8_input else batch.x

        def quantized(A: torch.Tensor, **how: Any) -> Any:
            is_blank = layer.fp8_input and A.data_ptr() == x.data_ptr()
            return (batch.x, batch.x_scale) if is_blank else quantize(A=A, **how)

        with patch.multiple(fused_moe, moe_kernel_quantize_input=quantized, **tiles):
            return fused_moe.fused_experts(x, first.data, second.data, *routes.choose(batch), **options)

    return forward


def vllm_cutlass(layer: Layer) -> Forward | None:
    first, second = projections(layer.experts)
    if encoding(first) != "fp8_channel":
        return None
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import run_cutlass_moe_fp8

    routes, widest = Routes(layer), max(first.shape[1:])
    options = {"activation": MoEActivation.SILU, "out_dtype": torch.bfloat16, "use_batched_format": False}
    options |= {"global_num_experts": routes.total, "expert_map": routes.expert_map, "expert_num_tokens": None}
    options |= {"per_act_token": True, "per_out_ch": True, "a2_scale": None, "permute_scratch": routes.scratch}
    for number, weight in enumerate((first, second), 1):
        outputs, inputs = (torch.full((routes.held,), size, device=DEVICE) for size in weight.shape[1:])
        options |= {f"w{number}": weight.data, f"w{number}_scale": weight.scale}
        options |= {f"ab_strides{number}": inputs, f"c_strides{number}": outputs}

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        x, x_scale = ops.scaled_fp8_quant(batch.x, use_per_token_if_dynamic=True)
        out, spaces = empty(x.shape), {name: empty(ids.numel(), widest) for name in ("workspace13", "workspace2")}
        run_cutlass_moe_fp8(out, x, a1q_scale=x_scale, topk_ids=ids, topk_weights=weights, **spaces, **options)
        return out

    return forward


def deepgemm(layer: Layer, count_rows: Callable[[torch.Tensor, Routes], Any] | None = None) -> Forward | None:
    first, second = projections(layer.experts)
    if encoding(first) != "fp8_block":
        return None
    routes = Routes(layer)

    def multiply(rows: tuple[torch.Tensor, torch.Tensor], weight: Weight, owners: torch.Tensor) -> torch.Tensor:
        product = empty(len(owners), weight.shape[1])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, (weight.data, weight.scale), product, owners)
        return product

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        x, x_scale, out = batch.x, batch.x_scale, empty(batch.x.shape)
        if x_scale is None:
            x, x_scale = fp8_utils.per_token_group_quant_fp8(x, 128, use_ue8m0=False)
        counts = count_rows(ids, routes) if count_rows else None
        x, x_scale, owners, places, alignment = deep_gemm_utils.deepgemm_moe_permute(
            x, x_scale, ids, routes.held, routes.expert_map, counts
        )
        with deep_gemm.mk_alignment_scope(alignment):
            gate_up = multiply((x, x_scale), first, owners)
            hidden = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(gate_up, use_ue8m0=False)
            parts = multiply(hidden, second, owners)
        deep_gemm_utils.deepgemm_unpermute_and_reduce(parts, ids, weights, places, routes.expert_map, out)
        return out

    return forward


def deepgemm_tight(layer: Layer) -> Forward | None:
    """For a share of the experts: buffers sized for the routes held here, as after an all-to-all, and not for all."""
    if layer.experts.placement is None:
        return None
    room: dict[int, torch.Tensor] = {}

    def count_rows(ids: torch.Tensor, routes: Routes) -> SimpleNamespace:
        if len(ids) not in room:  # counted before the capture, with a margin for later batches
            rows = min(int((ids < routes.held).sum()) * 11 // 10 + 32, ids.numel())
            room[len(ids)] = torch.tensor([rows + 127 * min(rows, routes.held)])  # each expert is padded to 128
        counts = deep_gemm_utils.count_expert_num_tokens(ids, routes.held, routes.expert_map)
        return SimpleNamespace(expert_num_tokens=counts, expert_num_tokens_cpu=room[len(ids)])

    return deepgemm(layer, count_rows)


def grouped_mm(layer: Layer) -> Forward | None:
    """`torch._grouped_mm`, with vLLM's fused kernels around it."""
    first, second = projections(layer.experts)
    if first.format != "dense":
        return None
    routes = Routes(layer)

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        rows, _, starts, places = routes.sort(batch.x, None, ids)
        ends = starts[1:].to(torch.int32)
        hidden, out = empty(len(rows), layer.experts.intermediate_size), empty(batch.x.shape)
        torch.ops._C.silu_and_mul(hidden, torch._grouped_mm(rows, first.data.mT, offs=ends))
        moe_unpermute(out, torch._grouped_mm(hidden, second.data.mT, offs=ends), weights, places, starts)
        return out

    return forward


def triton_kernels(layer: Layer) -> Forward | None:
    """OpenAI's `routing` and `matmul_ogs`, whose only gate is that of gpt-oss."""
    if layer.experts.activation.name != "gpt_oss":
        return None
    from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import triton_kernel_moe_forward
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    # isort: split
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # the imports above make vLLM's copy importable

    codes, scales, biases = [], [], []
    for weight in projections(layer.experts):
        assert weight.bias is not None
        swizzled, flex, scale = _swizzle_mxfp4(weight.data, weight.scale)
        codes.append(swizzled)
        scales.append(PrecisionConfig(weight_scale=scale, flex_ctx=FlexCtx(rhs_data=flex)))
        biases.append(weight.bias.float())
    quantization = config.mxfp4_w4a16_moe_quant_config(*scales, *biases)

    def forward(batch: Batch) -> torch.Tensor:
        routing = batch.logits, layer.router.top_k, layer.router.renormalize
        return triton_kernel_moe_forward(batch.x, *codes, *routing, quant_config=quantization)

    return forward
