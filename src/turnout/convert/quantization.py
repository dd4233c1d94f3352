"""Conversion between weight formats. It goes one expert at a time, so temporaries stay small beside the result."""

import torch

from ..errors import check_choice, check_type
from ..formats import FORMATS, dense, fp8_block, mxfp4
from ..weights import Weight, as_weight

_ENCODERS = {"fp8_block": fp8_block.encode, "mxfp4": mxfp4.encode}


@torch.no_grad()
def quantize(tensor: torch.Tensor | Weight, format: str, *, block: tuple[int, int] | None = None) -> Weight:
    """Rounds [E, out, in] to the nearest values of `format`, with scales that clip nothing.

    Args:
        tensor: the values, or a `Weight` in any format, whose bias is kept.
        format: "fp8_block", "mxfp4", or "dense" for what `dequantize` gives.
        block: the outputs and inputs that share an FP8 scale; (128, 128) unless given.
    """
    source = as_weight("tensor", tensor)
    check_choice("format", format, ("dense", *_ENCODERS))
    if format == "dense":
        return Weight(dequantize(source), bias=source.bias, block=block, lora=source.lora)
    if format == "mxfp4":
        check_choice("block (for MXFP4)", block, (None,))

    experts = source.shape[0]
    parts: list[torch.Tensor] = []
    for expert in range(experts):
        encoded = _ENCODERS[format](_decode(source, expert, torch.float32), block)
        parts = parts or [part.new_empty(experts, *part.shape[1:]) for part in encoded]
        for whole, part in zip(parts, encoded, strict=True):
            whole[expert] = part[0]
    return Weight(parts[0], format, scale=parts[1], bias=source.bias, block=block, lora=source.lora)


def dequantize(weight: Weight, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The values [E, out, in], without the bias. `dtype` is bf16 unless given; dense weights keep their own.

    MXFP4 to bf16 is exact: subnormals and -0 are kept, overflow is inf, and the scale 255 is NaN.
    """
    check_type("weight", weight, Weight)
    check_choice("dtype", dtype, (None, *dense.DTYPES, torch.float64))
    data = weight.data
    if weight.format == "dense":
        return data.to(dtype or data.dtype)
    dtype = dtype or torch.bfloat16
    if weight.format == "mxfp4" and data.is_cuda and dtype != torch.float64 and not torch.compiler.is_compiling():
        from ..backends.triton.dequantize import dequantize_mxfp4

        assert weight.scale is not None
        with torch.cuda.device(data.device):
            return dequantize_mxfp4(data, weight.scale, dtype)

    values = torch.empty(weight.shape, dtype=dtype, device=data.device)
    for expert in range(len(values)):
        values[expert] = _decode(weight, expert, dtype)[0]
    return values


def _decode(weight: Weight, expert: int, dtype: torch.dtype) -> torch.Tensor:
    scale = None if weight.scale is None else weight.scale[expert, None]
    return FORMATS[weight.format].decode(weight.data[expert, None], scale, weight.block, dtype)
