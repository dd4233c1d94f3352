"""What the Hopper kernels cannot do."""

import torch

from ....formats.fp8_block import BLOCK
from ....routing import top_k_of
from ....strides import last_offset
from ....weights import Rows, gate_and_up
from ... import Layer, Matmul
from ..inputs import is_aligned, is_input_major

_MOST_VALUES = 2**34  # of a GEMM's inputs: at two bytes each, what the tiled kernel's offsets reach


def decline(work: Layer | Matmul) -> str | None:
    if isinstance(work, Matmul):
        matrices, rows = [Rows(work.weight)], work.out.shape[0]
    else:
        matrices = [Rows(work.experts.down), *filter(None, gate_and_up(work.experts))]
        rows = work.x.shape[0] * top_k_of(work.routing)
    weight = matrices[0].weight
    if weight.format == "mxfp4":
        return "it reads MXFP4 only once `prepare` has repacked it, which takes sizes that are multiples of 64"
    if work.x.dtype == torch.float32 or weight.data.dtype == torch.float32:
        return "it does not multiply in fp32"
    if weight.format == "mxfp4_packed" and work.x.dtype == torch.float16:
        return "it decodes MXFP4 to bf16, and will not round fp16 x to match; unprepared weights take fp16"
    _, outputs, inputs = weight.shape
    if outputs % 16 or inputs % 16:
        return f"it needs sizes that are multiples of 16, not {outputs} and {inputs}"
    if rows * inputs > _MOST_VALUES or work.x.numel() > _MOST_VALUES:
        return "it takes at most 2^34 input values for each GEMM; max_scratch_bytes cuts a batch into chunks"
    if work.x_scale is not None and _is_far(work.x_scale, 0):
        return f"it needs x_scale to lie within 2^31 elements, not at strides {work.x_scale.stride()}"
    for matrix, first, step in matrices:
        strips = matrix.data if matrix.format == "mxfp4_packed" else None
        if any(each is not None and _is_far(each, 1) for each in (matrix.scale, matrix.bias, strips)):
            return "it needs an expert's scales, bias and prepared codes to lie within 2^31 elements each"
        if not (is_aligned(matrix.data) or (isinstance(work, Matmul) and is_input_major(matrix))):
            return f"it needs weights with contiguous inputs and rows aligned to 16, not strides {matrix.data.stride()}"
        if matrix.block not in (None, BLOCK):
            return f"it needs FP8 blocks of {BLOCK}, not {matrix.block}"
        if matrix.block and step == 1 and first % 64:
            return f"it needs FP8 gate and up rows that meet at a multiple of 64, not {first}; a pair may have any size"
    return None


def _is_far(tensor: torch.Tensor, first_axis: int) -> bool:
    """Whether an offset along the axes from `first_axis` on would not fit the int32 that the kernels keep it in."""
    return last_offset(tensor.shape[first_axis:], tensor.stride()[first_axis:]) >= 2**31
