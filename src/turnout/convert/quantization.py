"""Conversion between weight formats. It goes one expert at a time, so temporaries stay small beside the result."""

import torch

from ..dispatch.selection import backend
from ..errors import bad_value, check_choice, check_tensor, check_type
from ..formats import PACKED, QUANTIZED, STORED, dense, stored_name
from ..formats.parts import Parts, by_expert
from ..formats.strips import is_deinterleaved
from ..tracing import needs_op
from ..weights import Weight, as_weight, from_parts
from .prepare import pack_weight, unprepare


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

    scale_dtype = torch.float16 if source.data.dtype == torch.float16 else torch.bfloat16

    def convert(parts: Parts) -> Parts:
        values = parts.data
        if source.is_quantized:
            values = dequantize(from_parts(parts, source.format), dtype=torch.float32)
        return target.encode(values, block, zero_point, scale_dtype)  # type: ignore[arg-type]

    return source.with_parts(by_expert(convert, source.parts), format=format)


@torch.no_grad()
def quantize_into(weight: Weight, values: torch.Tensor) -> None:
    """Rounds `values` [E, out, in] into the tensors of a quantised weight, prepared or not, as `quantize` would."""
    check_choice("weight.format", stored_name(weight.format), QUANTIZED)
    check_tensor("values", values, weight.shape, dense.DTYPES)
    held = weight.parts.tensors()
    torch.autograd.graph.increment_version(list(held.values()))
    if values.device == weight.data.device and _on_a_gpu("quantize_into", weight, values):
        return
    like = unprepare(from_parts(weight.parts.map(lambda tensor: tensor[:1]), weight.format))
    for expert in range(len(values)):
        rounded = _rounded_like(like, values[expert, None].to(weight.data.device))
        if weight.format in PACKED:
            rounded = pack_weight(rounded, is_deinterleaved(weight.data))
        for name, tensor in rounded.parts.tensors().items():
            _copy(held[name][expert], tensor[0])


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies. A global scale may be one value, expanded, and rounding gives each expert one."""
    index = tuple(slice(1) if stride == 0 else slice(None) for stride in target.stride())
    target[index] = source[index]


def _rounded_like(like: Weight, values: torch.Tensor) -> Weight:
    assert like.scale is not None
    parts = STORED[like.format].encode(values, like.block, like.zero_point is not None, like.scale.dtype)
    return from_parts(parts, like.format)


def _on_a_gpu(conversion: str, weight: Weight, values: torch.Tensor) -> bool:
    """Whether a kernel has done it."""
    if not values.is_cuda or needs_op([values, *weight.tensors().values()]):
        return False
    with torch.cuda.device(values.device):
        return getattr(backend("triton"), conversion)(weight, values)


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
    if _on_a_gpu("dequantize", weight, values):
        return values
    for expert in range(len(values)):
        values[expert] = weight.decode(expert, values.dtype)
    return values
