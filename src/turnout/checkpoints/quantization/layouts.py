"""The layouts in which producers store a linear layer, and the one table that gives each its format."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...errors import check_tensor
from ...formats import dense, fp8_block, mxfp4, nibbles
from .packings import as_bytes, pack, repack_awq, unpack, unpack_awq
from .stored import StoredTensors

ACT_ORDER = "act-order, which is not supported: it shuffles each expert's inputs among the groups"
SCALES = ("weight_scale", "weight_scale_inv", "scale")
_WORDS, _BYTES = (torch.int32,), (torch.uint8,)

_Fields = dict[str, Any]  # the arguments of `Weight`


def _plain(stored: StoredTensors) -> _Fields:
    if (data := stored.get("weight")) is not None and data.dtype not in dense.DTYPES:
        raise ValueError(f"weight: {data.dtype} codes without their scales")
    return {"data": stored.take("weight", dtypes=dense.DTYPES)}


def _fp8(stored: StoredTensors) -> _Fields:
    data = stored.take("weight", dtypes=(fp8_block.FP8,))
    experts, outputs, inputs = data.shape
    rows, columns = stored.block(outputs, inputs)
    scale = stored.factors(*SCALES, shape=(experts, -(-outputs // rows), -(-inputs // columns)))
    return {"data": data, "scale": scale, "block": (rows, columns)}


def _mxfp4(stored: StoredTensors) -> _Fields:
    data = stored.take("weight", "weight_packed", dtypes=nibbles.CODE_DTYPES, matrix=False)  # gpt-oss has four axes
    return {"data": data, "scale": stored.take(*SCALES, dtypes=mxfp4.SCALE_DTYPES)}


def _modelopt_nvfp4(stored: StoredTensors) -> _Fields:
    data, scale = stored.take("weight", dtypes=_BYTES), stored.take("weight_scale", dtypes=(fp8_block.FP8,))
    return {"data": data, "scale": scale, "global_scale": stored.factors("weight_scale_2", shape=(len(data),))}


def _compressed_nvfp4(stored: StoredTensors) -> _Fields:
    data, scale = stored.take("weight_packed", dtypes=_BYTES), stored.take("weight_scale", dtypes=(fp8_block.FP8,))
    return {"data": data, "scale": scale, "global_scale": 1 / stored.factors("weight_global_scale", shape=(len(data),))}


def _modelopt_int4(stored: StoredTensors) -> _Fields:
    codes = unpack(stored.take("weight", dtypes=_BYTES).mT).mT ^ 8  # from two's complement, packed along the outputs
    return _int4(stored, pack(codes), stored.take("weight_scale", dtypes=dense.DTYPES), None)


def _compressed_int4(stored: StoredTensors) -> _Fields:
    data, zero_point = as_bytes(stored.take("weight_packed", dtypes=_WORDS)), None
    if not stored.symmetric:
        zero_point = unpack(stored.take("weight_zero_point", dtypes=_WORDS).mT).mT[:, : data.shape[1]]
    return _int4(stored, data, stored.take("weight_scale", dtypes=dense.DTYPES), zero_point)


def _compressed_int4_in_bytes(stored: StoredTensors) -> _Fields:
    def unsigned(name: str) -> torch.Tensor:
        codes = (stored.take(name, dtypes=(torch.int8,)) + 8).view(torch.uint8)
        if _any(codes > 15):
            raise ValueError(f"{name}: holds values that do not fit in 4 bits")
        return codes

    zero_point = None if stored.symmetric else unsigned("weight_zero_point")
    return _int4(stored, pack(unsigned("weight")), stored.take("weight_scale", dtypes=dense.DTYPES), zero_point)


def _gptq_v1(stored: StoredTensors) -> _Fields:
    """It stores each zero point less 1, subtracted from whole words, so a zero point of 0 borrows from the next."""
    return _gptq_v2(stored, 0x11111111)


def _gptq_v2(stored: StoredTensors, offset: int = 0) -> _Fields:
    data, zeros = as_bytes(stored.take("qweight", dtypes=_WORDS).mT), stored.take("qzeros", dtypes=_WORDS)
    return _int4(stored, data, stored.take("scales", dtypes=dense.DTYPES).mT, unpack(zeros + offset).mT)


def _awq(stored: StoredTensors) -> _Fields:
    codes, zeros = (stored.take(name, dtypes=_WORDS) for name in ("qweight", "qzeros"))
    return _int4(stored, repack_awq(codes), stored.take("scales", dtypes=dense.DTYPES).mT, unpack_awq(zeros).mT)


def _int4(stored: StoredTensors, data: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None) -> _Fields:
    inputs = 2 * data.shape[2]
    group = min(stored.block(1, inputs)[1], inputs)
    for name in ("g_idx", "weight_g_idx"):
        if (groups := stored.get(name)) is not None:
            check_tensor(name, groups, (len(data), inputs), (torch.int32, torch.int64))
            if _any(groups != torch.arange(inputs, device=groups.device) // group):
                raise ValueError(f"{name}: is {ACT_ORDER}")
    if stored.symmetric and zero_point is not None:
        if _any(zero_point != 8):
            raise ValueError("qzeros: expected zero points of 8, as the config says symmetric; is its format right?")
        zero_point = None
    zero_point = None if zero_point is None else zero_point.contiguous()
    return {"data": data.contiguous(), "scale": scale.contiguous(), "zero_point": zero_point, "block": (1, group)}


def _any(found: torch.Tensor) -> bool:
    return not found.is_meta and bool(found.any())


class StoredLayout(NamedTuple):
    format: str
    names: tuple[str, ...]  # of all that it may read but a bias. Some are optional, and some spell the same tensor
    convert: Callable[[StoredTensors], _Fields]


# Other people's words that are spelt as our formats are: a `quant_method`, and a `format` of compressed-tensors.
GPT_OSS_METHOD, UNCOMPRESSED = "mxfp4", "dense"
_GPTQ, _COMPRESSED = ("qweight", "scales", "qzeros"), ("weight_scale", "weight_zero_point", "weight_g_idx")
LAYOUTS = {
    "unquantised": StoredLayout("dense", ("weight",), _plain),
    "FP8": StoredLayout("fp8_block", ("weight", *SCALES), _fp8),
    "MXFP4": StoredLayout("mxfp4", ("weight", "weight_packed", *SCALES), _mxfp4),
    "ModelOpt NVFP4": StoredLayout("nvfp4", ("weight", "weight_scale", "weight_scale_2"), _modelopt_nvfp4),
    "compressed-tensors NVFP4": StoredLayout(
        "nvfp4", ("weight_packed", "weight_scale", "weight_global_scale"), _compressed_nvfp4
    ),
    # Its second scale only serves kernels that round these weights to FP8.
    "ModelOpt INT4": StoredLayout("int4", ("weight", "weight_scale", "weight_scale_2"), _modelopt_int4),
    "compressed-tensors INT4": StoredLayout("int4", ("weight_packed", *_COMPRESSED), _compressed_int4),
    "compressed-tensors INT4 in bytes": StoredLayout("int4", ("weight", *_COMPRESSED), _compressed_int4_in_bytes),
    "GPTQ v1": StoredLayout("int4", (*_GPTQ, "g_idx"), _gptq_v1),
    "GPTQ v2": StoredLayout("int4", (*_GPTQ, "g_idx"), _gptq_v2),
    "AWQ": StoredLayout("int4", _GPTQ, _awq),
}
