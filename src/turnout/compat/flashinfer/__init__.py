"""FlashInfer's FP8 block-scale MoE layer, under FlashInfer-Bench's signature and under FlashInfer's own."""

import torch

from ...errors import bad_value, check_choice
from .layer import Operands, Scalar, apply, check_operands
from .options import DEEPSEEK_V3, PerExpert, Swiglu, router_of

__all__ = ["run", "trtllm_fp8_block_scale_moe"]

_ROUTER = router_of(DEEPSEEK_V3, top_k=8, n_group=8, topk_group=4)


def run(
    routing_logits: torch.Tensor,
    routing_bias: torch.Tensor,
    hidden_states: torch.Tensor,
    hidden_states_scale: torch.Tensor,
    gemm1_weights: torch.Tensor,
    gemm1_weights_scale: torch.Tensor,
    gemm2_weights: torch.Tensor,
    gemm2_weights_scale: torch.Tensor,
    local_expert_offset: Scalar,
    routed_scaling_factor: Scalar,
    output: torch.Tensor | None = None,
    *,
    precision: str = "fast",
) -> torch.Tensor:
    """DeepSeek-V3's layer: the top 8 experts from the best 4 of 8 groups. Returns bf16 [T, H], in `output` if given.

    `hidden_states_scale` is [H / 128, T]. The first half of `gemm1_weights`' rows is up, and the second is the gate.
    """
    operands = check_operands(
        Operands(
            routing_logits,
            routing_bias,
            hidden_states,
            hidden_states_scale,
            gemm1_weights,
            gemm1_weights_scale,
            gemm2_weights,
            gemm2_weights_scale,
        )
    )
    return apply(operands, _ROUTER, Swiglu(), local_expert_offset, routed_scaling_factor, output, precision)


def trtllm_fp8_block_scale_moe(
    routing_logits: torch.Tensor,
    routing_bias: torch.Tensor | None,
    hidden_states: torch.Tensor,
    hidden_states_scale: torch.Tensor,
    gemm1_weights: torch.Tensor,
    gemm1_weights_scale: torch.Tensor,
    gemm2_weights: torch.Tensor,
    gemm2_weights_scale: torch.Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: Scalar,
    local_num_experts: int,
    routed_scaling_factor: Scalar | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    num_fused_shared_experts: int | None = None,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: torch.Tensor | None = None,
    gemm1_alpha: PerExpert = None,
    gemm1_beta: PerExpert = None,
    gemm1_clamp_limit: PerExpert = None,
    output: torch.Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: torch.Tensor | None = None,
    gemm2_bias: torch.Tensor | None = None,
    workspace_buffer: torch.Tensor | None = None,
    precision: str = "fast",
) -> torch.Tensor:
    """`run` with a choice of routing, under FlashInfer 0.7.8's signature. An unsupported value is refused by name.

    Methods: 0 softmax, then top-k; 1 top-k, then softmax; 2 DeepSeek-V3; 3 Llama 4; 4 as 0, renormalised.
    As in FlashInfer's kernel, only method 2 reads `routing_bias` and `routed_scaling_factor`.
    `tune_max_num_tokens` and `workspace_buffer` serve FlashInfer's tuning and scratch memory, and are not needed here.
    """
    check_choice("use_shuffled_weight", use_shuffled_weight, (False,))
    check_choice("weight_layout", weight_layout, (0,))
    check_choice("do_finalize", do_finalize, (True,))
    check_choice("enable_pdl", enable_pdl, (None, True))
    check_choice("fp8_quantization_type", fp8_quantization_type, (1,))
    check_choice("num_fused_shared_experts", num_fused_shared_experts, (None, 0))
    check_choice("activation_type", activation_type, (3,))
    check_choice("norm_topk_prob", norm_topk_prob, (True,))
    router = router_of(routing_method_type, top_k=top_k, n_group=n_group, topk_group=topk_group)
    swiglu = Swiglu(gemm1_clamp_limit, gemm1_alpha, gemm1_beta)
    operands = check_operands(
        Operands(
            routing_logits,
            routing_bias,
            hidden_states,
            hidden_states_scale,
            gemm1_weights,
            gemm1_weights_scale,
            gemm2_weights,
            gemm2_weights_scale,
            gemm1_bias,
            gemm2_bias,
        )
    )
    check_choice("valid_hidden_size", valid_hidden_size, (None, gemm2_weights.shape[1]))
    check_choice("valid_intermediate_size", valid_intermediate_size, (None, gemm2_weights.shape[2]))
    for name, given, found in (
        ("num_experts", num_experts, routing_logits.shape[1]),
        ("intermediate_size", intermediate_size, gemm2_weights.shape[2]),
        ("local_num_experts", local_num_experts, gemm2_weights.shape[0]),
    ):
        if given != found:
            raise bad_value(name, f"{found}, as the tensors have", given)
    factor = 1.0 if routed_scaling_factor is None else routed_scaling_factor
    if routing_method_type != DEEPSEEK_V3:
        operands, factor = operands._replace(routing_bias=None), 1.0
    return apply(operands, router, swiglu, local_expert_offset, factor, output, precision, routing_replay_out)
