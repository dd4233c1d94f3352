"""Each kind of checkpoint that serving engines load: its `quantization_config`, and its tensors for an `Experts`."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from turnout import testing
from turnout.checkpoints.quantization.writers import WRITERS, Encoding, config_group, write_finegrained, write_modelopt
from turnout.formats import nibbles

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
GPT_OSS = {"activation": "gpt_oss", "layout": "interleaved", "bias": True}
_PER_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}


class Kind(NamedTuple):
    options: dict  # of `random_experts`
    config: dict | None
    write: Callable  # from one expert's projection to its tensors
    has_zero_points: bool = False


def _words(codes, order=range(8)):
    """Eight codes along the last axis to a word; `order` says which of them each nibble has."""
    groups = codes.unflatten(-1, (-1, 8)).long()
    return sum(groups[..., code] << 4 * nibble for nibble, code in enumerate(order)).int()


def _gptq(weight):
    codes, scales = nibbles.split(weight.data)[0], weight.scale[0].T
    return {"qweight": _words(codes).T, "scales": scales, "qzeros": _words(torch.full_like(scales, 7))}


def _awq(weight):
    codes, zeros = (
        _words(each[0].T, (0, 2, 4, 6, 1, 3, 5, 7)) for each in (nibbles.split(weight.data), weight.zero_point)
    )
    return {"qweight": codes, "scales": weight.scale[0].T, "qzeros": zeros}


def _modelopt(weight):
    return write_modelopt(weight, None) | {"input_scale": torch.ones(())}


def _compressed(format, block=None, *, symmetric=True, inputs=None):
    encoding = Encoding(format, block, symmetric)
    group = config_group(encoding, ["Linear"]) | {"input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": group["format"], "config_groups": {"group_0": group}}
    options = {"format": format, "block": block}
    return Kind(options, config | {"ignore": []}, lambda weight: WRITERS[format].write(weight, encoding), not symmetric)


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_INT4 = {"format": "int4", "block": (1, 128)}
KINDS = {
    "bf16": Kind({}, None, lambda weight: {"weight": weight.data[0]}),
    "fp8": Kind({"format": "fp8_block"}, _FP8, lambda weight: write_finegrained(weight, None)),
    "mxfp4": Kind(  # DeepSeek-V4's
        {"format": "mxfp4"},
        _FP8 | {"store_dtype": "mxfp4"},
        lambda weight: {"weight": weight.data[0], "weight_scale": weight.scale[0]},
    ),
    "gpt_oss": Kind({"format": "mxfp4", **GPT_OSS}, {"quant_method": "mxfp4"}, None),
    "fp8_channel": _compressed("fp8_block", (1, None), inputs=_PER_TOKEN),
    "compressed_fp8": _compressed(
        "fp8_block", (128, 128), inputs=_PER_TOKEN | {"strategy": "group", "group_size": 128}
    ),
    "int4": _compressed("int4", (1, 32)),
    "int4_zero_points": _compressed("int4", (1, 128), symmetric=False),
    "gptq": Kind(_INT4, {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}, _gptq),
    "awq": Kind(_INT4, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, _awq, True),
    "compressed_mxfp4": _compressed("mxfp4"),
    "compressed_nvfp4": _compressed("nvfp4"),
    "nvfp4": Kind(
        {"format": "nvfp4"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []},
        _modelopt,
    ),
}


def random_experts(kind, sizes, **options):
    experts = testing.random_experts(*sizes, device=DEVICE, **KINDS[kind].options | options)

    def storable(weight):
        if weight.global_scale is None:
            return weight if KINDS[kind].has_zero_points else replace(weight, zero_point=None)
        rows = weight.shape[1] if weight is experts.down else experts.intermediate_size  # gate's differs from up's
        return replace(weight, global_scale=weight.global_scale[:, ::rows].repeat_interleave(rows, 1))

    return experts.map(storable)


def checkpoint(kind, experts):
    """Names as they follow `experts.`, with their tensors."""
    names = ("up_proj",) if experts.layout == "up" else ("gate_proj", "up_proj")
    for expert in range(experts.num_experts):
        for whole, projections in ((experts.gate_up, names), (experts.down, ("down_proj",))):
            for at, projection in enumerate(projections):
                weight = whole.map(lambda tensor: tensor[expert, None].chunk(len(projections), 1)[at])  # noqa: B023
                for leaf, tensor in KINDS[kind].write(weight).items():
                    yield f"{expert}.{projection}.{leaf}", tensor


def gpt_oss_share(experts, *, held=slice(None), rank=0, ranks=1, bias="bias"):
    """That model cuts each rank's part itself, in whole groups of 32 channels. Gives parameters' names and tensors."""
    for stem, weight, axis in (("w13", experts.gate_up, 1), ("w2", experts.down, 2)):
        for leaf, tensor in (("weight", weight.data), ("weight_scale", weight.scale), (bias, weight.bias)):
            if axis == tensor.ndim:
                yield f"{stem}_{leaf}", tensor[held] * (rank == 0)
            else:
                groups = tensor[held].unflatten(axis, (experts.intermediate_size // 32, -1))
                yield f"{stem}_{leaf}", groups.chunk(ranks, axis)[rank].flatten(axis, axis + 1)
