"""Conversion between weight formats. It goes one expert at a time, so temporaries stay small beside the result."""

import torch

from ..dispatch.selection import backend
from ..errors import bad_value, check_choice, check_type
from ..formats import QUANTIZED, STORED, dense
from ..formats.parts import Parts, by_expert
from ..tracing import needs_op
from ..weights import Weight, as_weight, from_parts


@torch.no_grad()
def quantize(
    tensor: torch.Tensor | Weight,
    format: str,
    *,
    block: tuple[int | None, int | None] | None = None,
    zero_point: bool = False,
) -> Weight:
    """Rounds [E, out, in] to the nearest values of `format`, with scales that clip nothing.

    Args:
        tensor: the values, or a `Weight` in any format, whose bias and LoRA are kept.
        format: the name of a format. The dense one holds what `dequantize` gives.
        block: the outputs and inputs that share a scale, where the format has a choice. None stands for a whole axis.
        zero_point: give each block one, where the format can have them.
    """
    source = as_weight("tensor", tensor)
    check_choice("format", format, STORED)
    check_type("zero_point", zero_point, bool)
    target = STORED[format]
    if zero_point and "zero_point" not in target.SUFFIXES:
        raise bad_value("zero_point", f"False for {format} weights", True)
    if format not in QUANTIZED:
        return Weight(dequantize(source), bias=source.bias, block=block, lora=source.lora)  # type: ignore[arg-type]

    def convert(parts: Parts) -> Parts:
        values = parts.data
        if source.is_quantized:
            values = dequantize(from_parts(parts, source.format), dtype=torch.float32)
        return target.encode(values, block, zero_point)  # type: ignore[arg-type]

    return source.with_parts(by_expert(convert, source.parts), format=format)


def dequantize(weight: Weight, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The values [E, out, in], without the bias. `dtype` is bf16 unless given; dense weights keep their own.

    MXFP4 to bf16 is exact: subnormals and -0 are kept, overflow is inf, and the scale 255 is NaN.
    """
    check_type("weight", weight, Weight)
    check_choice("dtype", dtype, (None, *dense.DTYPES, torch.float64))
    data = weight.data
    if not weight.is_quantized:
        return data.to(dtype or data.dtype)
    values = torch.empty(weight.shape, dtype=dtype or torch.bfloat16, device=data.device)
    if data.is_cuda and not needs_op(list(weight.tensors().values())):
        with torch.cuda.device(data.device):
            if backend("triton").dequantize(weight, values):
                return values
    for expert in range(len(values)):
        values[expert] = weight.decode(expert, values.dtype)
    return values
