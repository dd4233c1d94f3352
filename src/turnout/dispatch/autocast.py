"""Under `torch.autocast`, x and dense weights take its dtype, as those of `F.linear` do. Routing stays in fp32.

This comes before the checks, so arguments of the wrong type pass through for those to report.
"""

import torch

from ..formats.dense import DTYPES
from ..weights import Experts, Weight
from .calls import LayerCall, MatmulCall

is_on = torch._C._is_any_autocast_enabled  # the public form needs a device's name, which is slow to get


def layer(call: LayerCall) -> LayerCall:
    dtype = _dtype(call.x, call.experts.down) if isinstance(call.experts, Experts) else None
    return (
        call
        if dtype is None
        else call._replace(x=call.x.to(dtype), experts=call.experts.map(lambda weight: cast(weight, dtype)))
    )


def matmul(call: MatmulCall) -> MatmulCall:
    dtype = _dtype(call.x, call.weight)
    return call if dtype is None else call._replace(x=call.x.to(dtype), weight=cast(call.weight, dtype))


def _dtype(x: torch.Tensor, weight: Weight) -> torch.dtype | None:
    if not isinstance(x, torch.Tensor) or x.dtype not in DTYPES or x.is_meta:
        return None
    if not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type) if x.dtype == torch.float32 or not weight.is_quantized else x.dtype


def cast(weight: Weight, dtype: torch.dtype) -> Weight:
    if weight.is_quantized or weight.data.dtype == dtype:
        return weight
    return Weight(weight.data.to(dtype), bias=weight.bias, lora=weight.lora)
