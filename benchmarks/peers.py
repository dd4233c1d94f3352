"""Other libraries as whole layers, from logits to the summed output, put together as vLLM puts them together.

Each public function repacks a layer's weights, which is not timed, and returns a function of a batch. It returns None
if the library has no kernel for that layer.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from harness import DEVICE
from layers import Batch, Layer
from vllm.model_executor.layers.fused_moe import config, deep_gemm_utils, fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import MoEPermuteScratch, moe_permute, moe_unpermute
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk
from vllm.model_executor.layers.quantization.utils import fp8_utils, marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types
from vllm.utils import deep_gemm

from turnout import Activation, Experts, Weight

Forward = Callable[[Batch], torch.Tensor]

_empty = partial(torch.empty, dtype=torch.bfloat16, device=DEVICE)


class _Routes:
    """vLLM's kernels for choosing experts and for sorting rows by expert."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.total, self.held = layer, layer.experts.total_experts, layer.experts.num_experts
        self.scratch = MoEPermuteScratch(layer.max_tokens, layer.router.top_k, self.total, self.held, DEVICE)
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


def _projections(experts: Experts) -> tuple[Weight, Weight]:
    assert isinstance(experts.gate_up, Weight)
    return experts.gate_up, experts.down


def vllm_triton(layer: Layer) -> Forward | None:
    first, second = _projections(layer.experts)
    if first.format == "mxfp4":
        return None
    routes, quantization = _Routes(layer), None
    if first.format == "fp8_block":
        quantization = config.fp8_w8a8_moe_quant_config(first.scale, second.scale, block_shape=[128, 128])
    options = {"global_num_experts": routes.total, "expert_map": routes.expert_map, "quant_config": quantization}
    own_file, quantize = fused_moe.get_config_file_name, fused_moe.moe_kernel_quantize_input

    def tuned_file(*sizes: Any) -> str:
        """Where vLLM has no tiles tuned for the H100, those for the H200 take the place of its defaults."""
        name = own_file(*sizes)
        shipped = (Path(fused_moe.__file__).parent / "configs" / name).exists()
        return name if shipped else name.replace("H100_80GB_HBM3", "H200")

    def forward(batch: Batch) -> torch.Tensor:
        # The function refuses FP8 rows, so it gets a blank, and the rows where it would have quantised that.
        x = _empty(batch.x.shape) if layer.fp8_input else batch.x

        def quantized(A: torch.Tensor, **how: Any) -> Any:
            is_blank = layer.fp8_input and A.data_ptr() == x.data_ptr()
            return (batch.x, batch.x_scale) if is_blank else quantize(A=A, **how)

        with patch.multiple(fused_moe, get_config_file_name=tuned_file, moe_kernel_quantize_input=quantized):
            return fused_moe.fused_experts(x, first.data, second.data, *routes.choose(batch), **options)

    return forward


def deepgemm(layer: Layer, count_rows: Callable[[torch.Tensor, _Routes], Any] | None = None) -> Forward | None:
    first, second = _projections(layer.experts)
    if first.format != "fp8_block":
        return None
    routes = _Routes(layer)

    def multiply(rows: tuple[torch.Tensor, torch.Tensor], weight: Weight, owners: torch.Tensor) -> torch.Tensor:
        product = _empty(len(owners), weight.shape[1])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, (weight.data, weight.scale), product, owners)
        return product

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        x, x_scale, out = batch.x, batch.x_scale, _empty(batch.x.shape)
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

    def count_rows(ids: torch.Tensor, routes: _Routes) -> SimpleNamespace:
        if len(ids) not in room:  # counted before the capture, with a margin for later batches
            rows = min(int((ids < routes.held).sum()) * 11 // 10 + 32, ids.numel())
            room[len(ids)] = torch.tensor([rows + 127 * min(rows, routes.held)])  # each expert is padded to 128
        counts = deep_gemm_utils.count_expert_num_tokens(ids, routes.held, routes.expert_map)
        return SimpleNamespace(expert_num_tokens=counts, expert_num_tokens_cpu=room[len(ids)])

    return deepgemm(layer, count_rows)


def grouped_mm(layer: Layer) -> Forward | None:
    """`torch._grouped_mm`, with vLLM's fused kernels around it."""
    first, second = _projections(layer.experts)
    if first.format != "dense":
        return None
    routes = _Routes(layer)

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        rows, _, starts, places = routes.sort(batch.x, None, ids)
        ends = starts[1:].to(torch.int32)
        hidden, out = _empty(len(rows), layer.experts.intermediate_size), _empty(batch.x.shape)
        torch.ops._C.silu_and_mul(hidden, torch._grouped_mm(rows, first.data.mT, offs=ends))
        moe_unpermute(out, torch._grouped_mm(hidden, second.data.mT, offs=ends), weights, places, starts)
        return out

    return forward


def marlin(layer: Layer) -> Forward | None:
    experts = layer.experts
    if experts.down.format != "mxfp4":
        return None
    more_hidden, more_intermediate = -experts.hidden_size % 256, -experts.intermediate_size % 128
    first, second = _projections(experts)
    first, second = _pad(first, 2 * more_intermediate, more_hidden), _pad(second, more_hidden, more_intermediate)
    codes1, codes2, scale1, scale2, bias1, bias2 = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
        SimpleNamespace(params_dtype=torch.bfloat16),
        *(getattr(weight, part) for part in ("data", "scale", "bias") for weight in (first, second)),
    )
    routes = _Routes(layer)
    options = {"quant_type_id": scalar_types.float4_e2m1f.id}
    options["workspace"] = marlin_utils.marlin_make_workspace_new(DEVICE, 4)
    if experts.activation.name == "gpt_oss":
        options["activation"] = MoEActivation.SWIGLUOAI
    else:
        options["clamp_limit"] = experts.activation.limit

    def forward(batch: Batch) -> torch.Tensor:
        x = F.pad(batch.x, (0, more_hidden)) if more_hidden else batch.x
        out = fused_marlin_moe(x, codes1, codes2, bias1, bias2, scale1, scale2, *routes.choose(batch), **options)
        return out[:, : experts.hidden_size]

    return forward


def _pad(weight: Weight, outputs: int, inputs: int) -> Weight:
    """Adds zeros at the ends of an MXFP4 weight. With more outputs, gate and up rows must be interleaved."""
    assert weight.scale is not None
    scale = F.pad(weight.scale, (0, inputs // 32, 0, outputs), value=int(weight.scale.min()))
    bias = None if weight.bias is None else F.pad(weight.bias, (0, outputs))
    return Weight(F.pad(weight.data, (0, inputs // 2, 0, outputs)), "mxfp4", scale=scale, bias=bias)


def triton_kernels(layer: Layer) -> Forward | None:
    """OpenAI's `routing` and `matmul_ogs`, whose only gate is that of gpt-oss."""
    if layer.experts.activation.name != "gpt_oss":
        return None
    from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import triton_kernel_moe_forward
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    # isort: split
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # the imports above make vLLM's copy importable

    codes, scales, biases = [], [], []
    for weight in _projections(layer.experts):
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


class _HummingGemm:
    """One projection of every expert, with the tiles that Humming's own heuristics choose."""

    def __init__(self, weight: Weight, kind: str) -> None:
        from humming.forward import may_process_input
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        experts, self.outputs, inputs = weight.shape
        tensors = {"weight": weight.data, "weight_scale": weight.scale}
        formats: dict[str, Any] = {"weight_config": {"quant_method": "mxfp4"}}
        if weight.format == "fp8_block":
            groups = {"dtype": "float8e4m3", "group_size": 128}
            formats = {"weight_config": groups | {"group_size_n": 128}, "input_config": groups}
            tensors["weight"] = weight.data.view(torch.int32)
        if weight.bias is not None:
            tensors["bias"] = weight.bias
        with DEVICE:
            module = HummingLayer(
                shape_n=self.outputs,
                shape_k=inputs,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=experts,
                has_bias="bias" in tensors,
                torch_dtype=torch.bfloat16,
                **formats,
            )
        module.load_from_tensors(tensors)
        module.transform()
        self._tiles = get_heuristics_config(module.humming_config, gemm_type=kind)
        self._run = partial(
            module, compute_config=json.dumps({"gemm_type": kind}), tuning_config=json.dumps(self._tiles)
        )
        self._process = partial(may_process_input, module.humming_config)

    def inputs(self, x: torch.Tensor, **options: Any) -> tuple[Any, Any]:
        """Rows and scales as this GEMM takes them, after the activation if one is given."""
        return self._process(x, **options)[:2]

    def tile_height(self, rows: int) -> int:
        return next(tile["block_shape"][0] for above, up_to, tile in self._tiles if above < rows <= up_to)

    def __call__(self, x: torch.Tensor, x_scale: torch.Tensor | None, routes: int, **options: Any) -> torch.Tensor:
        product = _empty(routes, self.outputs)
        self._run(x, input_scale=x_scale, outputs=product, **options)
        return product


def _humming_gate(activation: Activation) -> dict[str, str]:
    """Humming compiles its activation from a CUDA expression of the gate `a` and the up value `b`."""
    gate, up, limit = "a", "b", activation.limit
    if limit is not None:
        gate, up = f"fminf(a, {limit}f)", f"fminf(fmaxf(b, -{limit}f), {limit}f)"
    if activation.name == "gpt_oss":
        code = f"{gate} / (1.0f + __expf(-{activation.alpha}f * {gate})) * ({up} + 1.0f)"
        return {"activation_type": "binary_interleaved", "activation_impl": code}
    return {"activation_type": "binary_split", "activation_impl": f"{gate} / (1.0f + __expf(-{gate})) * {up}"}


def humming_indexed(layer: Layer) -> Forward | None:
    """The GEMMs gather and scatter rows themselves."""
    if layer.experts.down.format == "dense":
        return None
    first, second = (_HummingGemm(weight, "indexed") for weight in _projections(layer.experts))
    routes, gate = _Routes(layer), _humming_gate(layer.experts.activation)

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        likely_rows = -(-ids.numel() * routes.held // routes.total)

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
        return moe_fused_mul_sum(parts, weights, _empty(batch.x.shape), ids, routes.expert_map)

    return forward


def humming_grouped(layer: Layer) -> Forward | None:
    """The GEMMs take rows that are sorted by expert."""
    if layer.experts.down.format == "dense":
        return None
    first, second = (_HummingGemm(weight, "grouped_contiguous") for weight in _projections(layer.experts))
    routes, gate = _Routes(layer), _humming_gate(layer.experts.activation)

    def forward(batch: Batch) -> torch.Tensor:
        weights, ids = routes.choose(batch)
        likely_rows, out = -(-ids.numel() * routes.held // routes.total), _empty(batch.x.shape)
        x, x_scale = (batch.x, batch.x_scale) if layer.fp8_input else first.inputs(batch.x)
        x, x_scale, starts, places = routes.sort(x, x_scale, ids)
        schedule = {"routes": ids.numel(), "valid_shape_m": likely_rows, "expert_layout": starts}
        hidden = second.inputs(first(x, x_scale, **schedule), num_valid_tokens=starts[-1:], **gate)
        moe_unpermute(out, second(*hidden, **schedule), weights, places, starts)
        return out

    return forward
