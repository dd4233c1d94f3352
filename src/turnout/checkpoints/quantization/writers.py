"""Quantised experts in the layouts that others publish, and the layout that each format is written in."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple

import torch

from ...weights import Weight
from .layouts import GPT_OSS_METHOD, LAYOUTS
from .packings import pack
from .schemes import PER_ROW
from .stored import Sharing

Tensors = dict[str, torch.Tensor]


class Encoding(NamedTuple):
    """What a config must say of a layer's routed experts.

    Attributes:
        block: the outputs and inputs that share a scale in the file, where the format has a choice.
        divides: a file that divides by the global scales would hold the same values.
    """

    format: str
    block: Sharing | None = None
    symmetric: bool = True
    divides: bool = True


def encoding_of(weights: Sequence[Weight], rows: Sequence[int], *, whole_blocks: bool) -> Encoding:
    """One for all of a layer's weights, whose linear layers have `rows` outputs. Blocks shrink as far as that takes.

    With `whole_blocks`, none is partial, for readers that work out their size from the count of scales.
    """
    first = weights[0]
    factors = [each.global_scale for each in weights if each.global_scale is not None and not each.data.is_meta]
    divides = all(torch.equal(1 / (1 / each), each) for each in factors)
    if first.block is None:
        return Encoding(first.format, divides=divides)
    sizes = [(*each.block, *each.shape[1:]) for each in weights if each.block]
    block: Sharing = PER_ROW
    if any(height > 1 or width < inputs for height, width, _, inputs in sizes):
        edges = [count for each, count in zip(sizes, rows, strict=True) if whole_blocks or count < each[2]]
        is_tiled = whole_blocks or WRITERS[first.format].whole_groups
        block = gcd(*(each[0] for each in sizes), *edges), gcd(*(gcd(each[1], each[3] * is_tiled) for each in sizes))
    return Encoding(first.format, block, all(each.zero_point is None for each in weights))


def reblock(weight: Weight, block: Sharing | None) -> Weight:
    """Each new block takes the scale of the old one at its corner. Values stay if none lies in two old ones."""
    if block is None or weight.block is None:
        return weight
    sizes = weight.shape[1:]
    height, width = sides = [side or size for side, size in zip(block, sizes, strict=True)]
    rows, columns = (
        [place // old for place in range(0, size, side)]
        for size, side, old in zip(sizes, sides, weight.block, strict=True)
    )
    parts = weight.parts
    picked = {name: each[:, rows][:, :, columns] for name, each in parts.tensors().items() if name != "data"}
    return weight.with_parts(parts._replace(**picked, block=(height, width)))  # type: ignore[arg-type]


def _tensors(weight: Weight) -> Tensors:
    return {name: tensor[0] for name, tensor in weight.parts.tensors().items()}


def _global_scale(weight: Weight) -> torch.Tensor:
    factors = _tensors(weight)["global_scale"]
    if not factors.is_meta and not factors.eq(factors[0]).all():
        raise ValueError("global_scale: differs between the outputs of one projection, which no checkpoint can hold")
    return factors[:1]


def _words(pairs: torch.Tensor) -> torch.Tensor:
    return pairs.flatten().view(torch.int32).view(len(pairs), -1)


def _compressed_fp8(weight: Weight, encoding: Encoding) -> Tensors:
    held = _tensors(weight)
    return {"weight": held["data"], "weight_scale": held["scale"]}


def _compressed_mxfp4(weight: Weight, encoding: Encoding) -> Tensors:
    held = _tensors(weight)
    return {"weight_packed": held["data"], "weight_scale": held["scale"]}


def _compressed_nvfp4(weight: Weight, encoding: Encoding) -> Tensors:
    return _compressed_mxfp4(weight, encoding) | {"weight_global_scale": 1 / _global_scale(weight)}


def _compressed_int4(weight: Weight, encoding: Encoding) -> Tensors:
    held, (_, outputs, inputs) = _tensors(weight), weight.shape
    tensors = {"weight_packed": _words(held["data"]), "weight_scale": held["scale"]}
    if not encoding.symmetric:
        zeros = held["zero_point"] & 15 if "zero_point" in held else held["data"].new_full(held["scale"].shape, 8)
        tensors["weight_zero_point"] = _words(pack(torch.nn.functional.pad(zeros.T, (0, -outputs % 8)))).T
    return tensors | {"weight_shape": torch.tensor([outputs, inputs])}


def write_finegrained(weight: Weight, encoding: Encoding) -> Tensors:
    held = _tensors(weight)
    return {"weight": held["data"], "weight_scale_inv": held["scale"]}


def write_modelopt(weight: Weight, encoding: Encoding) -> Tensors:
    held = _tensors(weight)
    return {"weight": held["data"], "weight_scale": held["scale"], "weight_scale_2": _global_scale(weight)[0]}


class FormatWriter(NamedTuple):
    """How compressed-tensors stores a format.

    Attributes:
        compressor, arguments: the `format` and the `weights` of its config group.
        method: the `quant_method` under which transformers itself has the format, if it has.
        whole_groups: compressed-tensors takes no partial one.
        is_read: transformers expands experts in this format rightly, unless they have zero points.
    """

    compressor: str
    arguments: dict[str, Any]
    write: Callable[[Weight, Encoding], Tensors]
    method: str | None = None
    whole_groups: bool = False
    is_read: bool = True


_FP4 = {"type": "float", "num_bits": 4}
_MXFP4 = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_FP8, _INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
_BY_LAYOUT = {
    "FP8": FormatWriter("float-quantized", _FP8, _compressed_fp8, "fp8"),
    "MXFP4": FormatWriter("mxfp4-pack-quantized", _MXFP4, _compressed_mxfp4, GPT_OSS_METHOD),
    "compressed-tensors NVFP4": FormatWriter("nvfp4-pack-quantized", _NVFP4, _compressed_nvfp4, is_read=False),
    "compressed-tensors INT4": FormatWriter("pack-quantized", _INT4, _compressed_int4, whole_groups=True),
}
WRITERS = {LAYOUTS[layout].format: writer for layout, writer in _BY_LAYOUT.items()}


def config_group(encoding: Encoding, targets: list[str]) -> dict[str, Any]:
    writer = WRITERS[encoding.format]
    weights = writer.arguments | {"symmetric": encoding.symmetric, "dynamic": False}
    if encoding.block == PER_ROW:
        weights["strategy"] = "channel"
    elif encoding.block is not None and writer.whole_groups:
        weights |= {"strategy": "group", "group_size": encoding.block[1]}
    elif encoding.block is not None:
        weights |= {"strategy": "block", "block_structure": list(encoding.block)}
    return {"targets": targets, "format": writer.compressor, "weights": weights, "input_activations": None}
