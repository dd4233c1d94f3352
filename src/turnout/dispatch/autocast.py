"""Under `torch.autocast`, x and dense weights take its dtype, as those of `F.linear` do. Routing stays in fp32.

This comes before the checks, so arguments of the wrong type pass through for those to report.
"""

import torch

from ..formats.dense import DTYPES
from ..weights import Experts, Weight, projections
from .calls import LayerCall, MatmulCall

is_on = torch._C._is_any_autocast_enabled  # the public form needs a device's name, which is slow to get


def layer(call: LayerCall) -> LayerCall:
    dtype = _dtype(call.x, call.experts.down) if isinstance(call.experts, Experts) else None
    return call if dtype is None else call._replace(x=call.x.to(dtype), experts=_cast_experts(call.experts, dtype))


def matmul(call: MatmulCall) -> MatmulCall:
    dtype = _dtype(call.x, call.weight)
    return call if dtype is None else call._replace(x=call.x.to(dtype), weight=_cast(call.weight, dtype))


def _dtype(x: torch.Tensor, weight: Weight) -> torch.dtype | None:
    if not isinstance(x, torch.Tensor) or x.dtype not in DTYPES or x.is_meta:
        return None
    if not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type) if weight.format == "dense" or x.dtype == torch.float32 else x.dtype


def _cast(weight: Weight, dtype: torch.dtype) -> Weight:
    if weight.format != "dense" or weight.data.dtype == dtype:
        return weight
    return Weight(weight.data.to(dtype), bias=weight.bias, lora=weight.lora)


def _cast_experts(experts: Experts, dtype: torch.dtype) -> Experts:
    *first, down = (_cast(weight, dtype) for weight in projections(experts))
    shared = None if experts.shared is None else _cast_experts(experts.shared, dtype)
    if down is experts.down and shared is experts.shared:
        return experts
    return Experts(
        first[0] if len(first) == 1 else (first[0], first[1]),
        down,
        activation=experts.activation,
        layout=experts.layout,
        weight_on=experts.weight_on,
        placement=experts.placement,
        shared=shared,
        rounding=experts.rounding,
    )
