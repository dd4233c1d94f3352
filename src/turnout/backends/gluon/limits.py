"""What the Gluon kernels cannot do."""

import torch

from ...formats import PACKED, packed_name
from ...routing import top_k_of
from ...strides import last_offset
from ...weights import Rows, gate_and_up
from .. import Layer, Matmul
from .formats import DECODERS
from .inputs import is_aligned, is_input_major

_MOST_VALUES = 2**34  # of a GEMM's inputs: at two bytes each, what the tiled kernel's offsets reach


def decline(work: Layer | Matmul, takes_input_major: bool) -> str | None:
    if isinstance(work, Matmul):
        matrices, rows = [Rows(work.weight)], work.out.shape[0]
    else:
        matrices = [Rows(work.experts.down), *filter(None, gate_and_up(work.experts))]
        rows = work.x.shape[0] * top_k_of(work.routing)
    weight = matrices[0].weight
    if weight.format not in DECODERS:
        if packed_name(weight.format) in DECODERS:
            return f"it reads {weight.format} only once `prepare` has repacked it; docs/formats.md says what that takes"
        return f"it has no loop for {weight.format} weights"
    if work.x.dtype == torch.float32 or weight.data.dtype == torch.float32:
        return "it does not multiply in fp32"
    decoder = DECODERS[weight.format]
    codecs = [decoder.codec(rows.weight, work.x.dtype) for rows in matrices]
    if None in codecs or len(set(codecs)) > 1:
        blocks = " and ".join(dict.fromkeys(str(rows.weight.block) for rows in matrices))
        return f"it needs one kind of scale in all projections, in blocks of {decoder.BLOCKS}, and these have {blocks}"
    if isinstance(work, Matmul) and work.exact_weights and codecs[0] is not None and codecs[0].rounds:
        return "it rounds these weights to bf16"
    _, outputs, inputs = weight.shape
    if outputs % 16 or inputs % 16:
        return f"it needs sizes that are multiples of 16, not {outputs} and {inputs}"
    if rows * inputs > _MOST_VALUES or work.x.numel() > _MOST_VALUES:
        return "it takes at most 2^34 input values for each GEMM; max_scratch_bytes cuts a batch into chunks"
    if work.x_scale is not None and _is_far(work.x_scale, 0):
        return f"it needs x_scale to lie within 2^31 elements, not at strides {work.x_scale.stride()}"
    for matrix, first, step in matrices:
        strips = matrix.data if matrix.format in PACKED else None
        if any(
            each is not None and _is_far(each, 1) for each in (matrix.scale, matrix.global_scale, matrix.bias, strips)
        ):
            return "it needs an expert's scales, bias and prepared codes to lie within 2^31 elements each"
        if not (is_aligned(matrix.data) or (takes_input_major and is_input_major(matrix))):
            return f"it needs weights with contiguous inputs and rows aligned to 16, not strides {matrix.data.stride()}"
        if codecs[0] is not None and codecs[0].block_scaled and step == 1 and first % 64:
            return f"it needs FP8 gate and up rows that meet at a multiple of 64, not {first}; a pair may have any size"
    return None


def _is_far(tensor: torch.Tensor, first_axis: int) -> bool:
    """Whether an offset along the axes from `first_axis` on would not fit the int32 that the kernels keep it in."""
    return last_offset(tensor.shape[first_axis:], tensor.stride()[first_axis:]) >= 2**31
