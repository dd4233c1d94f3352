"""How an engine's parameters hold a projection while it loads, and how to read and write them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from ...checkpoints.quantization.layouts import LAYOUTS
from ...checkpoints.quantization.packings import pack, unpack
from ...checkpoints.quantization.schemes import PER_ROW
from ...checkpoints.quantization.stored import Sharing, StoredTensors
from ...formats import PACKED, packed_name
from ...formats.int4 import LEAST_GROUP
from ...weights import Weight
from .plugin import NotCovered


class Storage(NamedTuple):
    """One way to hold a projection.

    Attributes:
        layout: one of `LAYOUTS`.
        leaves: what follows `w13_` or `w2_` in the parameters' names: the codes, then the scales, then any other.
        is_transposed: the codes and scales are those of compressed-tensors' INT4, but with the inputs first.
    """

    layout: str
    leaves: tuple[str, ...]
    block: Sharing = (None, None)
    symmetric: bool = True
    is_transposed: bool = False

    @property
    def format(self) -> str:
        return LAYOUTS[self.layout].format

    @property
    def can_be_prepared(self) -> bool:
        return packed_name(self.format) in PACKED

    def read(self, tensors: Mapping[str, torch.Tensor]) -> Weight:
        """From each leaf's tensor. Only INT4 is copied."""
        last = self.leaves[-1]
        if self.is_transposed:
            codes, scales = (tensors[leaf].mT for leaf in self.leaves[:2])
            tensors = {"weight_packed": codes, "weight_scale": scales}
        elif last in _GLOBAL_SCALES and tensors[last].ndim == 2:  # gate and up have one each
            each = [self.read({**tensors, last: column}).parts for column in tensors[last].unbind(1)]
            shares = [parts.tensors()["global_scale"].chunk(len(each), 1)[at] for at, parts in enumerate(each)]
            return replace(self.read({**tensors, last: tensors[last][:, 0]}), global_scale=torch.cat(shares, 1))
        fields = LAYOUTS[self.layout].convert(StoredTensors(tensors, self.block, self.symmetric))
        return Weight(format=self.format, **fields)

    def write(self, weight: Weight) -> dict[str, torch.Tensor]:
        """The codes and scales that a 4-bit weight was read from."""
        codes, scales = weight.data, weight.parts.tensors()["scale"]
        if self.layout == "AWQ":  # a word has the even outputs, and then the odd ones
            codes, scales = pack(unpack(codes).mT.unflatten(2, (-1, 4, 2)).mT.flatten(2)), scales.mT
        if self.layout in ("AWQ", _INT4):
            codes = codes.contiguous().view(torch.int32)
        if self.is_transposed:
            codes, scales = codes.mT, scales.mT
        return dict(zip(self.leaves, (codes, scales), strict=False))


_INT4, _GLOBAL_SCALES = "compressed-tensors INT4", ("weight_scale_2", "weight_global_scale")
UNQUANTIZED = Storage("unquantised", ("weight",))
MXFP4 = Storage("MXFP4", ("weight", "weight_scale"))
COMPRESSED_MXFP4 = Storage("MXFP4", ("weight_packed", "weight_scale"))
MODELOPT_NVFP4 = Storage("ModelOpt NVFP4", ("weight", "weight_scale", "weight_scale_2"))
COMPRESSED_NVFP4 = Storage("compressed-tensors NVFP4", ("weight_packed", "weight_scale", "weight_global_scale"))


def fp8(scales: str, block: list[int] | None, *, is_per_channel: bool = False) -> Storage:
    if block is None and not is_per_channel:
        raise NotCovered("its FP8 weights have one scale per tensor")
    return Storage("FP8", ("weight", scales), PER_ROW if block is None else (block[0], block[1]))


def compressed_int4(bits: int, group: int | None, *, symmetric: bool = True, is_transposed: bool = False) -> Storage:
    leaves = "weight_packed", "weight_scale", *(() if symmetric else ("weight_zero_point",))
    return Storage(_INT4, leaves, _groups(bits, group), symmetric, is_transposed)


def gptq(bits: int, group: int) -> Storage:
    """The engines take only symmetric GPTQ for these layers, and do not read its zero points."""
    return Storage(_INT4, ("qweight", "scales"), _groups(bits, group), is_transposed=True)


def awq(bits: int, group: int) -> Storage:
    return Storage("AWQ", ("qweight", "scales", "qzeros"), _groups(bits, group), symmetric=False)


def _groups(bits: int, group: int | None) -> Sharing:
    if bits != 4:
        raise NotCovered(f"its weights are integers of {bits} bits")
    if group is None or group == -1:
        return PER_ROW
    if group % LEAST_GROUP:
        raise NotCovered(f"its weights are in groups of {group}, which is no multiple of {LEAST_GROUP}")
    return 1, group
