"""Random codes, under the names that checkpoints give them."""

import re

import torch

import turnout
from turnout.convert.sharding import Share, shard
from turnout.weights import Rows, gate_and_up, projections

INDEX = "model.safetensors.index.json"
EXPERT = re.compile(r"experts\.(\d+\.)?(gate_|up_|down_|w\d).*(weight|proj)$")
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def fp8_codes(tensor, block=32):
    """Random codes and power-of-two scales, in place of a tensor's values."""
    *experts, rows, columns = tensor.shape
    scale = torch.randint(-5, -2, (*experts, -(-rows // block), -(-columns // block))).exp2()
    return torch.randn(tensor.shape).to(torch.float8_e4m3fn), scale


def mxfp4_codes(*shape):
    *leading, inputs = shape
    codes = torch.randint(256, (*leading, inputs // 2), dtype=torch.uint8)
    return codes, torch.randint(120, 124, (*leading, inputs // 32), dtype=torch.uint8)


def to_fp8(name, tensor):
    if not EXPERT.search(name):
        return {name: tensor}
    return dict(zip((name, name + "_scale_inv"), fp8_codes(tensor), strict=True))


def assert_same_values(experts, values, modules, *, tolerance=0.0):
    """`values` has a producer's own expansion of each module's three projections, rounded to its dtype."""
    gate, up = gate_and_up(experts)
    for expert, module in enumerate(modules):
        for rows, name in ((gate, "gate_proj"), (up, "up_proj"), (Rows(experts.down), "down_proj")):
            expected = values[f"{module}.{name}.weight"]
            got = rows.weight.decode(expert, expected.dtype)[rows.first :][: len(expected)]
            torch.testing.assert_close(got, expected, rtol=tolerance, atol=0)


def assert_shares_are_cuts(folder, layer, whole):
    for share in (Share(1, 2), Share(0, 2, split="intermediate"), Share(1, 2, split="intermediate")):
        loaded, expected = turnout.load_experts(folder, layer, share=share).experts, shard(whole, share)
        assert vars(loaded.placement) == vars(expected.placement)
        for got, wanted in zip(projections(loaded), projections(expected), strict=True):
            assert got.format == wanted.format and got.data.untyped_storage().nbytes() == got.data.nbytes
            assert torch.equal(*(turnout.dequantize(each, dtype=torch.float32) for each in (got, wanted)))
