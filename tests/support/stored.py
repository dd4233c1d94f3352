"""Random codes, under the names that checkpoints give them."""

import re

import torch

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
