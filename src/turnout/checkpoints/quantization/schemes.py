"""The layouts in which producers store a linear layer, and the one table that gives each its format."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import torch

from ...errors import bad_value, check_tensor
from ...formats import dense, fp8_block, mxfp4, nibbles
from ...weights import Weight
from .packings import as_bytes, pack, unpack, unpack_awq

ACT_ORDER = "act-order, which is not supported: it shuffles each expert's inputs among the groups"
PER_TENSOR, PER_ROW = (None, None), (1, None)
# Activations are scaled as they come, and a shape shows in the tensors.
UNUSED = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "weight_shape")
_SCALES = ("weight_scale", "weight_scale_inv", "scale")
_WORDS, _BYTES = (torch.int32,), (torch.uint8,)

_Fields = dict[str, Any]  # the arguments of `Weight`


@dataclass(frozen=True)
class Scheme:
    """How one linear layer is stored.

    Attributes:
        layout: a key of `LAYOUTS`.
        block: the outputs and inputs that share a scale, where the layout leaves that open. None is all of them.
        symmetric: integer codes have no zero points of their own.
        others: what else the config may mean, tried in order if the tensors do not fit.
    """

    layout: str
    block: tuple[int | None, int | None] | None = None
    _: KW_ONLY
    symmetric: bool = True
    others: tuple["Scheme", ...] = ()

    @property
    def format(self) -> str:
        return LAYOUTS[self.layout].format

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """All that it may read, apart from a bias. Some are optional, and some are spellings of one tensor."""
        return LAYOUTS[self.layout].names

    def __str__(self) -> str:
        named: dict[Any, str] = {None: "", PER_TENSOR: " per tensor", PER_ROW: " per channel"}
        rows, inputs = self.block or PER_TENSOR
        sharing = f" in groups of {inputs}" if rows == 1 else f" in blocks of {rows} x {inputs}"
        return self.layout + named.get(self.block, sharing) + " with zero points" * (not self.symmetric)

    def to_weight(self, tensors: Mapping[str, torch.Tensor]) -> Weight:
        """From one layer's tensors, by the last parts of their names, or from several layers' stacked on a first axis.

        The result may share memory with them. Anything that it would leave out or get wrong raises ValueError.
        """
        try:
            stored = _Stored(self, tensors)
            return Weight(format=self.format, bias=stored.get("bias"), **LAYOUTS[self.layout].convert(stored))
        except (ValueError, TypeError) as error:
            for other in self.others:
                with suppress(ValueError):
                    return other.to_weight(tensors)
            raise ValueError(f"as {self}: {error}") from error


def is_plain(names: Collection[str]) -> bool:
    return "weight" in names and not any(name in names for name in (*_SCALES, "weight_scale_2"))


def fuse_gate_up(gate: Weight, up: Weight) -> Weight | tuple[Weight, Weight]:
    """One weight with gate's rows and then up's. They stay a pair where one block would need a scale from each."""
    if gate.block and gate.shape[1] % gate.block[0]:
        return gate, up
    ups = iter(up.tensors().values())
    return gate.map(lambda tensor: torch.cat((tensor, next(ups)), 1))


class _Stored:
    """A layer's tensors, each with the experts as its first axis."""

    def __init__(self, scheme: Scheme, tensors: Mapping[str, torch.Tensor]) -> None:
        if "pre_quant_scale" in tensors:
            raise ValueError("pre_quant_scale: scaling each expert's input by factors of its own is not supported")
        if unknown := sorted(tensors.keys() - {*scheme.tensor_names, "bias", *UNUSED}):
            raise ValueError(f"{unknown[0]}: a tensor that this format is not known to have")
        is_one = (
            max((tensors[name].ndim for name in ("weight", "weight_packed", "qweight") if name in tensors), default=2)
            <= 2
        )
        self.scheme, self._tensors = scheme, {name: each[None] if is_one else each for name, each in tensors.items()}

    def get(self, name: str) -> torch.Tensor | None:
        return self._tensors.get(name)

    def take(self, *spellings: str, dtypes: Collection[torch.dtype], matrix: bool = True) -> torch.Tensor:
        found = [name for name in spellings if name in self._tensors]
        if len(found) != 1:
            raise ValueError(
                f"{' and '.join(found)}: expected only one" if found else f"{spellings[0]}: no such tensor"
            )
        tensor = self._tensors[found[0]]
        check_tensor(found[0], tensor, ("E", "rows", "columns") if matrix else tensor.shape, dtypes)
        return tensor

    def factors(self, *spellings: str, shape: tuple[int, ...]) -> torch.Tensor:
        """In fp32, which is exact. Producers differ in their axes of size 1, and a stack may have a single factor."""
        tensor = self.take(*spellings, dtypes=(*dense.DTYPES, torch.float8_e8m0fnu, torch.uint8), matrix=False)
        tensor = (tensor.view(torch.float8_e8m0fnu) if tensor.dtype == torch.uint8 else tensor).float()
        if tensor.numel() == 1 and all(size == 1 for size in shape[1:]):
            return tensor.reshape(()).expand(shape).contiguous()
        if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
            name = next(name for name in spellings if name in self._tensors)
            raise bad_value(name, f"shape {list(shape)}", list(tensor.shape))
        return tensor.reshape(shape)

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows, columns = self.scheme.block or PER_TENSOR
        return rows or outputs, columns or inputs


def _plain(stored: _Stored) -> _Fields:
    if (data := stored.get("weight")) is not None and data.dtype not in dense.DTYPES:
        raise ValueError(f"weight: {data.dtype} codes without their scales")
    return {"data": stored.take("weight", dtypes=dense.DTYPES)}


def _fp8(stored: _Stored) -> _Fields:
    data = stored.take("weight", dtypes=(fp8_block.FP8,))
    experts, outputs, inputs = data.shape
    rows, columns = stored.block(outputs, inputs)
    scale = stored.factors(*_SCALES, shape=(experts, -(-outputs // rows), -(-inputs // columns)))
    return {"data": data, "scale": scale, "block": (rows, columns)}


def _mxfp4(stored: _Stored) -> _Fields:
    data = stored.take("weight", "weight_packed", dtypes=nibbles.CODE_DTYPES, matrix=False)  # gpt-oss has four axes
    return {"data": data, "scale": stored.take(*_SCALES, dtypes=mxfp4.SCALE_DTYPES)}


def _modelopt_nvfp4(stored: _Stored) -> _Fields:
    data, scale = stored.take("weight", dtypes=_BYTES), stored.take("weight_scale", dtypes=(fp8_block.FP8,))
    return {"data": data, "scale": scale, "global_scale": stored.factors("weight_scale_2", shape=(len(data),))}


def _compressed_nvfp4(stored: _Stored) -> _Fields:
    data, scale = stored.take("weight_packed", dtypes=_BYTES), stored.take("weight_scale", dtypes=(fp8_block.FP8,))
    return {"data": data, "scale": scale, "global_scale": 1 / stored.factors("weight_global_scale", shape=(len(data),))}


def _modelopt_int4(stored: _Stored) -> _Fields:
    codes = unpack(stored.take("weight", dtypes=_BYTES).mT).mT ^ 8  # from two's complement, packed along the outputs
    return _int4(stored, pack(codes), stored.take("weight_scale", dtypes=dense.DTYPES), None)


def _compressed_int4(stored: _Stored) -> _Fields:
    data, zero_point = as_bytes(stored.take("weight_packed", dtypes=_WORDS)), None
    if not stored.scheme.symmetric:
        zero_point = unpack(stored.take("weight_zero_point", dtypes=_WORDS).mT).mT[:, : data.shape[1]]
    return _int4(stored, data, stored.take("weight_scale", dtypes=dense.DTYPES), zero_point)


def _compressed_int4_in_bytes(stored: _Stored) -> _Fields:
    def unsigned(name: str) -> torch.Tensor:
        codes = (stored.take(name, dtypes=(torch.int8,)) + 8).view(torch.uint8)
        if _any(codes > 15):
            raise ValueError(f"{name}: holds values that do not fit in 4 bits")
        return codes

    zero_point = None if stored.scheme.symmetric else unsigned("weight_zero_point")
    return _int4(stored, pack(unsigned("weight")), stored.take("weight_scale", dtypes=dense.DTYPES), zero_point)


def _gptq_v1(stored: _Stored) -> _Fields:
    """It stores each zero point less 1, subtracted from whole words, so a zero point of 0 borrows from the next."""
    return _gptq_v2(stored, 0x11111111)


def _gptq_v2(stored: _Stored, offset: int = 0) -> _Fields:
    data, zeros = as_bytes(stored.take("qweight", dtypes=_WORDS).mT), stored.take("qzeros", dtypes=_WORDS)
    return _int4(stored, data, stored.take("scales", dtypes=dense.DTYPES).mT, unpack(zeros + offset).mT)


def _awq(stored: _Stored) -> _Fields:
    codes, zeros = (unpack_awq(stored.take(name, dtypes=_WORDS)).mT for name in ("qweight", "qzeros"))
    return _int4(stored, pack(codes), stored.take("scales", dtypes=dense.DTYPES).mT, zeros)


def _int4(stored: _Stored, data: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None) -> _Fields:
    inputs = 2 * data.shape[2]
    group = min(stored.block(1, inputs)[1], inputs)
    for name in ("g_idx", "weight_g_idx"):
        if (groups := stored.get(name)) is not None:
            check_tensor(name, groups, (len(data), inputs), (torch.int32, torch.int64))
            if _any(groups != torch.arange(inputs, device=groups.device) // group):
                raise ValueError(f"{name}: is {ACT_ORDER}")
    if stored.scheme.symmetric and zero_point is not None:
        if _any(zero_point != 8):
            raise ValueError("qzeros: expected zero points of 8, as the config says symmetric; is its format right?")
        zero_point = None
    zero_point = None if zero_point is None else zero_point.contiguous()
    return {"data": data.contiguous(), "scale": scale.contiguous(), "zero_point": zero_point, "block": (1, group)}


def _any(found: torch.Tensor) -> bool:
    return not found.is_meta and bool(found.any())


class StoredLayout(NamedTuple):
    format: str
    names: tuple[str, ...]
    convert: Callable[[_Stored], _Fields]


_GPTQ, _COMPRESSED = ("qweight", "scales", "qzeros"), ("weight_scale", "weight_zero_point", "weight_g_idx")
LAYOUTS = {
    "unquantised": StoredLayout("dense", ("weight",), _plain),
    "FP8": StoredLayout("fp8_block", ("weight", *_SCALES), _fp8),
    "MXFP4": StoredLayout("mxfp4", ("weight", "weight_packed", *_SCALES), _mxfp4),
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
PLAIN = Scheme("unquantised")
