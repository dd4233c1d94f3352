"""FlashInfer's routing and activation arguments as a `Router` and an `Activation`."""

import math

import torch

from ...activations import Activation
from ...errors import bad_value, check_choice
from ...routing import Router

SOFTMAX, TOP_K_SOFTMAX, DEEPSEEK_V3, LLAMA4, SOFTMAX_RENORMALIZED = range(5)
PerExpert = torch.Tensor | float | None


def router_of(method: int, *, top_k: int, n_group: int | None, topk_group: int | None) -> Router:
    check_choice("routing_method_type", method, range(5))
    groups = int(n_group or 1)  # FlashInfer's callers say "no groups" with None, 0 or 1
    kept = int(topk_group or groups)
    if kept > groups:
        raise bad_value("topk_group", f"at most n_group, {groups}", kept)
    if method == DEEPSEEK_V3:
        return Router(int(top_k), score="sigmoid", num_groups=groups, top_groups=kept)
    if kept != groups:
        raise bad_value("n_group", f"no groups, with routing_method_type {int(method)}", groups)
    if method == LLAMA4:
        check_choice("top_k (with Llama 4's routing)", top_k, (1,))
        return Router(1, score="sigmoid", renormalize=False)
    return Router(int(top_k), renormalize=bool(method != SOFTMAX))


def activation_of(alpha: PerExpert, beta: PerExpert, limit: PerExpert) -> Activation:
    """FlashInfer's is `gate * sigmoid(alpha * gate) * (up + beta)`, after the clamps."""
    slope, shift = _shared("gemm1_alpha", alpha, 1.0), _shared("gemm1_beta", beta, 0.0)
    bound = _shared("gemm1_clamp_limit", limit, math.inf)
    check_choice("gemm1_beta", shift, (0, 1))
    for name, value in (("gemm1_alpha", slope), ("gemm1_clamp_limit", bound)):
        if not value > 0:
            raise bad_value(name, "a positive number", value)
    if shift == 1:
        return Activation("gpt_oss", alpha=slope, limit=bound)
    check_choice("gemm1_alpha (unless gemm1_beta is 1)", slope, (1,))
    return Activation("silu", limit=None if bound == math.inf else bound)


def _shared(name: str, value: PerExpert, default: float) -> float:
    """The one value of all experts. Kernels are compiled for it, so it must be known without waiting for the GPU."""
    if not isinstance(value, torch.Tensor):
        return default if value is None else float(value)
    if not value.is_cpu:
        raise bad_value(name, "a number or a CPU tensor", f"a tensor on {value.device}")
    values = value.unique().tolist()
    if len(values) != 1:
        raise bad_value(name, "the same value for every expert", values)
    return float(values[0])
