"""FlashInfer's routing and activation arguments as a `Router` and an `Activation`."""

import math
from functools import partial
from numbers import Real
from typing import NamedTuple

import torch

from ...activations import Activation
from ...errors import bad_type, bad_value, check_choice, check_tensor
from ...routing import Router

SOFTMAX, TOP_K_SOFTMAX, DEEPSEEK_V3, LLAMA4, SOFTMAX_RENORMALIZED = range(5)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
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


class Swiglu(NamedTuple):
    """FlashInfer's `gate * sigmoid(alpha * gate) * (up + beta)`, after the clamps, in the order of a table's row."""

    gemm1_clamp_limit: PerExpert = None
    gemm1_alpha: PerExpert = None
    gemm1_beta: PerExpert = None


_SILU = Activation("silu")
_DEFAULTS = Swiglu(math.inf, 1.0, 0.0)


def activation_of(swiglu: Swiglu, experts: int, device: torch.device) -> tuple[Activation, torch.Tensor | None]:
    """An activation and its table. There is none where the host sees that an `Activation` says it all."""
    if all(value is None for value in swiglu):
        return _SILU, None
    columns = [
        _column(name, default if value is None else value, experts, device)
        for name, value, default in zip(Swiglu._fields, swiglu, _DEFAULTS, strict=True)
    ]
    match columns:
        case float(limit), float(alpha), float(1):
            return Activation("gpt_oss", alpha=alpha, limit=limit), None
        case float(limit), float(1), float(0):
            return Activation("silu", limit=None if limit == math.inf else limit), None
    full = partial(torch.full, (experts,), dtype=torch.float32, device=device)
    return Activation("gpt_oss"), torch.stack([full(each) if isinstance(each, float) else each for each in columns], 1)


def _column(name: str, value: PerExpert, experts: int, device: torch.device) -> float | torch.Tensor:
    """One number for all experts, or each one's on `device`. Reading values that lie on a GPU would wait for it."""
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, Real):
            raise bad_type(name, "a number or a tensor", repr(value))
        return _checked(name, float(value))
    if value.is_cpu:
        distinct = [_checked(name, float(each)) for each in value.unique().tolist()]
        if len(distinct) == 1:
            return distinct[0]
    value = value.reshape(1).expand(experts) if value.numel() == 1 else value
    check_tensor(name, value, (experts,), FLOATS, None if value.is_cpu else device)
    return value.to(device, torch.float32)


def _checked(name: str, value: float) -> float:
    if name != "gemm1_clamp_limit" and not math.isfinite(value):
        raise bad_value(name, "finite numbers", value)
    if name != "gemm1_beta" and not value > 0:
        raise bad_value(name, "positive numbers", value)
    return value
