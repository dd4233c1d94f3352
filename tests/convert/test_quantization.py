import math

import pytest
import torch

import turnout
from support.cases import input_major
from turnout import Weight, testing
from turnout.convert.prepare import pack

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def normal(*shape, device="cpu"):
    rows = testing.random_rows(math.prod(shape[:-1]), shape[-1], dtype=torch.float32, device=device)
    return rows.view(shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("layout", ["checkpoint", "gpt_oss", "input_major", "prepared"])
def test_every_mxfp4_code_with_every_scale(layout, dtype, device):
    codes = torch.arange(16, dtype=torch.uint8).repeat(1, 256, 4)
    data = (codes[..., 0::2] | codes[..., 1::2] << 4).to(device)
    scale = torch.arange(256, dtype=torch.uint8, device=device).view(1, 256, 1).repeat(1, 1, 2)
    weight = Weight(data.view(1, 256, 2, 16) if layout == "gpt_oss" else data, "mxfp4", scale=scale)
    weight = {"input_major": input_major, "prepared": pack}.get(layout, lambda same: same)(weight)

    exact = [[math.ldexp(value, exponent - 127) for value in E2M1 * 4] for exponent in range(255)]
    expected = torch.tensor(exact, dtype=torch.float64).to(dtype)
    actual = turnout.dequantize(weight, dtype=dtype)[0].cpu()
    assert torch.equal(actual[:255].view(torch.uint8), expected.view(torch.uint8))
    assert actual[255].isnan().all()


def test_mxfp4_rounds_ties_to_the_even_code(device):
    values = [6.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 0.26, 0.74, 1.26, 1.74, 2.51, 3.49, 5.01, 0.0]
    nearest = [6.0, 0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 0.5, 0.5, 1.5, 1.5, 3.0, 3.0, 6.0, 0.0]
    values, nearest = (torch.tensor([[row + [-v for v in row]]], device=device) / 64 for row in (values, nearest))
    assert torch.equal(turnout.dequantize(turnout.quantize(values, "mxfp4"), dtype=torch.float32), nearest)


def test_mxfp4_takes_the_smallest_scale_that_clips_nothing(device):
    largest = torch.tensor([3.0, 3.01, 6.0, 6.01, 2.0**-140, 2.0**127, torch.inf, torch.nan], device=device)
    weight = turnout.quantize(largest.view(1, -1, 1).expand(1, -1, 32), "mxfp4")
    assert weight.scale.flatten().tolist() == [126, 127, 127, 128, 0, 252, 255, 255]


def test_mxfp4_values_survive_a_round_trip(device):
    weight = testing.random_weight(3, 40, 96, format="mxfp4", bias=True, device=device)
    again = turnout.quantize(weight, "mxfp4")
    assert torch.equal(turnout.dequantize(again), turnout.dequantize(weight))
    assert again.bias is weight.bias


@pytest.mark.parametrize("block", [None, (32, 64), (1, 128)])
def test_fp8_scales_each_block_by_itself(block, device):
    height, width = block or (128, 128)
    values = normal(2, 200, 300, device=device)
    values[:, height : 2 * height] *= 1e6
    values[:, :, width : 2 * width] *= 1e-6
    weight = turnout.quantize(values, "fp8_block", block=block)
    assert weight.scale.shape == (2, math.ceil(200 / height), math.ceil(300 / width))
    assert weight.data.is_contiguous() and weight.data.float().abs().max() == 448
    error = (turnout.dequantize(weight, dtype=torch.float32) - values).abs() / values.abs()
    assert error.quantile(0.99) <= 2**-4  # half a step of three mantissa bits; the rest are subnormal


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_blocks_of_zeros(format, device):
    values = normal(2, 256, 256, device=device)
    values[0, :128, 128:] = values[1] = 0
    decoded = turnout.dequantize(turnout.quantize(values, format))
    assert decoded.isfinite().all() and decoded[0, 128:].any()
    assert not decoded[0, :128, 128:].any() and not decoded[1].any()


def test_dense_weights_are_not_copied():
    values = normal(2, 8, 8)
    assert turnout.dequantize(turnout.quantize(values, "dense")) is values


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"format: expected one of 'dense', 'fp8_block', 'mxfp4', .* got 'int3'"):
        turnout.quantize(normal(1, 8, 32), "int3")
    with pytest.raises(ValueError, match="tensor: expected a multiple of 32 inputs for MXFP4, got 40"):
        turnout.quantize(normal(1, 8, 40), "mxfp4")
    with pytest.raises(ValueError, match=r"tensor: expected shape \[E, out, in\], got \[8, 32\]"):
        turnout.quantize(normal(8, 32), "mxfp4")
    with pytest.raises(ValueError, match="block: expected two positive ints"):
        turnout.quantize(normal(1, 8, 32), "fp8_block", block=(0, 128))
    with pytest.raises(TypeError, match="weight: expected a Weight, got Tensor"):
        turnout.dequantize(normal(1, 8, 32))
