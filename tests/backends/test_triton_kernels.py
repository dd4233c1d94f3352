"""The Triton backend's own parts. What every backend must do is in test_layer.py and test_grouped_mm.py."""

import math
from itertools import chain

import pytest
import torch
import triton
import triton.language as tl

import turnout
from support.cases import FORMATS, FP16, FP32, Case, Problem
from turnout import Routing, Weight, reference, testing
from turnout.backends import Layer, Matmul
from turnout.backends import triton as backend
from turnout.backends.common.combine import combine
from turnout.backends.common.quantize import quantize_rows
from turnout.backends.triton import layer as triton_layer
from turnout.backends.triton import tiles
from turnout.backends.triton.formats.decode import decode_e2m1, decode_fp8, e8m0_factors
from turnout.device import Gpu, gpu_of
from turnout.formats.fp8_block import FP8
from turnout.formats.nibbles import E2M1
from turnout.schedule import Plan

BF16 = torch.bfloat16
AMPERE = Gpu("RTX 3090", 86, 82, 101376)  # what is chosen for it runs on any later GPU, and in the interpreter


def assert_same_bits(actual, expected):
    actual, is_nan = actual.cpu(), expected.isnan()
    assert torch.equal(actual.isnan(), is_nan)
    assert torch.equal(actual[~is_nan].view(torch.uint8), expected[~is_nan].view(torch.uint8))


def every_mxfp4_value(dtype):
    """[scale, byte, nibble]."""
    codes = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in E2M1], dtype=torch.float64)
    pairs = torch.stack((codes.repeat(16), codes.repeat_interleave(16)), 1)
    factors = torch.tensor([2.0 ** (scale - 127) for scale in range(255)] + [math.nan], dtype=torch.float64)
    return (factors[:, None, None] * pairs).to(dtype)


@triton.jit
def decode_every_fp8(out):
    code = tl.arange(0, 512)
    tl.store(out + code, decode_fp8(code.to(tl.uint8), out.dtype.element_ty))


@triton.jit
def decode_every_mxfp4(out):
    scale, byte = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, 256)[None, :]
    values = decode_e2m1(tl.broadcast_to(byte.to(tl.uint8), (16, 256)), e8m0_factors(scale))
    tl.store(out + (scale * 256 + byte)[:, :, None] * 2 + tl.arange(0, 2), values)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_fp8_is_decoded_exactly(dtype, device):
    out = torch.empty(512, dtype=dtype, device=device)
    decode_every_fp8[(1,)](out)
    assert_same_bits(out, torch.arange(512).to(torch.uint8).view(FP8).to(dtype))


def test_mxfp4_is_decoded_exactly(device):
    out = torch.empty(256, 256, 2, dtype=BF16, device=device)
    decode_every_mxfp4[(16,)](out)
    assert_same_bits(out, every_mxfp4_value(BF16))


@pytest.mark.parametrize(("dtype", "input_major"), [(BF16, False), (BF16, True), (FP16, False), (FP32, False)])
def test_mxfp4_is_dequantised_exactly(dtype, input_major, device):
    data = torch.arange(256, dtype=torch.uint8, device=device).repeat(2, 128, 1)
    scale = torch.arange(256, dtype=torch.uint8, device=device).view(2, 128, 1).repeat(1, 1, 16)
    if input_major:
        data, scale = data.mT.contiguous().mT, scale.mT.contiguous().mT
    values = data.new_empty(2, 128, 512, dtype=dtype)
    assert backend.dequantize(Weight(data, "mxfp4", scale=scale), values)
    assert_same_bits(values, every_mxfp4_value(dtype).view(2, 128, 512))


@pytest.mark.parametrize(("terms", "limit"), [(1, 0.04), (2, 0.002)])
def test_quantised_rows(terms, limit, device):
    x = testing.random_rows(19, 640, device=device)[:, :600:2] * torch.logspace(-20, 20, 19, device=device)[:, None]
    x[3] = 0
    codes, scale = quantize_rows(x, terms, gpu_of(device))
    assert codes.shape == (19, terms, 300)
    testing.assert_rows_close(codes.double().sum(1) * scale.repeat_interleave(128, 1)[:, :300], x, limit=limit)


@pytest.mark.parametrize("top_k", [3, 25])
def test_combine_adds_in_slot_order(top_k, device):
    """The terms differ so much in size that another order would round differently."""
    tokens, hidden, generator = 3, 1040, torch.Generator().manual_seed(0)
    rows = torch.randperm(tokens * top_k, generator=generator).view(tokens, top_k)
    parts = testing.random_rows(tokens * top_k, hidden, dtype=FP32) * torch.logspace(0, 6, tokens * top_k)[:, None]
    weights = 2.0 ** torch.randint(-3, 3, (top_k, tokens), generator=generator).T
    parts[rows[1, 1]], weights[1, 1], rows[1, 1] = torch.nan, torch.nan, -1
    expected = torch.zeros(tokens, hidden)
    for row, weight in zip(rows.T, weights.T, strict=True):
        expected += (parts[row] * weight[:, None]).where(row[:, None] >= 0, 0)

    out, routing = torch.empty(tokens, hidden, device=device), Routing(rows.to(device), weights.to(device))
    layer = Layer(out, None, routing, testing.random_experts(1, hidden, 8, device=device), out, gpu_of(device))
    combine(parts.to(device), Plan(None, None, rows.int().to(device)), routing, layer)
    assert_same_bits(out, expected)


@pytest.mark.parametrize(
    "case",
    [
        Case("bf16-x", "fp8_block", sizes=(2, 160, 80), experts={"layout": "interleaved", "block": (48, 16)}),
        Case("fp16-x", "fp8_block", FP16, sizes=(2, 160, 80)),
        Case("fp8-x", "fp8_block", sizes=(2, 160, 80), inputs=("x_scale",)),
    ],
    ids=str,
)
def test_fp8_needs_no_fp8_hardware_and_then_rounds_nothing_to_it(case, device):
    problem = Problem(case, device, tokens=5)
    routing, out = turnout.route(problem.logits, problem.router), torch.empty(5, 160, dtype=case.dtype, device=device)
    backend.forward(Layer(problem.x, problem.tensors.get("x_scale"), routing, problem.experts, out, AMPERE))
    problem.limit = testing.error_limit(problem.experts, precision="high")
    problem.check(out)


def tiles_of(kind):
    widest = (own for (of, _), own in tiles.WIDEST.items() if of == kind)
    return dict.fromkeys(chain(tiles.KINDS[kind].tiles, *widest))


@pytest.mark.parametrize(
    ("format", "tile"),
    [
        (format, tile)
        for format, kind in zip(FORMATS, ("16-bit", "fp8", "e2m1", "4-bit", "scaled 4-bit"), strict=True)
        for tile in tiles_of(kind)
    ],
    ids=str,
)
def test_every_tile(format, tile, device, monkeypatch):
    """The first expert has a band of 8 token tiles and a part of another, and the last strip is partial."""
    fitted = tiles.fit(tile, tiles.TileKind(2, 2 if format == "dense" else 1, ()), gpu_of(device) or AMPERE)
    monkeypatch.setattr(triton_layer, "choose_tile", lambda *_: fitted)
    weight = testing.random_weight(3, tile.block_n + 16, 160, format=format, device=device)
    ends = torch.tensor([8, 8, 9], dtype=torch.int32, device=device) * tile.block_m + 1
    x = testing.random_rows(9 * tile.block_m + 3, 160, device=device)
    actual = x.new_empty(len(x), weight.shape[1])
    backend.grouped_mm(Matmul(x, None, weight, None, ends, None, actual, gpu_of(device)))  # a replay has its own tile
    testing.assert_rows_close(actual, reference.grouped_mm(x, weight, ends=ends), limit=testing.error_limit(weight))


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_mxfp4_scales_at_any_address_among_nan_bytes(offset, device):
    weight = testing.random_weight(2, 21, 160, format="mxfp4", device=device)
    scale = torch.full((2, 21, 17), 255, dtype=torch.uint8, device=device)[..., offset : offset + 10 : 2]
    weight = Weight(weight.data, "mxfp4", scale=scale.copy_(weight.scale))
    x, ids = testing.random_rows(2, 160, device=device), torch.tensor([[1], [0]], device=device)
    testing.assert_rows_close(
        turnout.grouped_mm(x, weight, ids, backend="triton"), reference.grouped_mm(x, weight, ids)
    )


def test_the_last_of_1024_experts(device):
    weight, x = testing.random_weight(1024, 16, 16, device=device), testing.random_rows(2, 16, device=device)
    ids = torch.tensor([[1023, 0], [511, 1023]], device=device)
    testing.assert_rows_close(
        turnout.grouped_mm(x, weight, ids, backend="triton"), reference.grouped_mm(x, weight, ids)
    )


def test_offsets_past_32_bits(device, unpoisoned):
    """Only the rows in use are touched. They lie in the buffer's upper half, so that a wrapped offset stays inside."""
    buffer = torch.empty(2**32 + 2**12, dtype=torch.uint8, device=device)[2**31 :]
    weight, (x, x_scale) = (
        testing.random_weight(3, 16, 32, format="fp8_block", device=device),
        testing.random_fp8_rows(3, 32, device=device),
    )
    far_data = buffer.view(FP8).as_strided((3, 16, 32), (2**30, 32, 1)).copy_(weight.data)
    far_x = buffer[1024:].view(FP8).as_strided((3, 32), (2**30, 1)).copy_(x)
    ids, options = torch.tensor([[0], [1], [2]], device=device), {"precision": "high", "backend": "triton"}
    actual = turnout.grouped_mm(
        far_x, Weight(far_data, "fp8_block", scale=weight.scale), ids, x_scale=x_scale, **options
    )
    testing.assert_rows_close(actual, reference.grouped_mm(x, weight, ids, x_scale=x_scale))


def test_ends_out_of_range_write_nothing_outside(device):
    weight, x = testing.random_weight(3, 16, 16, device=device), testing.random_rows(4, 16, device=device)
    ends, buffer = torch.tensor([-9, 2, 99], dtype=torch.int32, device=device), x.new_full((24, 16), 7)
    backend.grouped_mm(Matmul(x, None, weight, None, ends, None, buffer[10:14], gpu_of(device)))
    assert (buffer[:10] == 7).all() and (buffer[14:] == 7).all()
    testing.assert_rows_close(buffer[10:14], reference.grouped_mm(x, weight, ends=ends))


def test_high_precision_keeps_a_dense_fp16_intermediate_from_overflowing(device):
    problem = Problem(Case("huge", dtype=FP16, gain=1000), device, "triton", tokens=3)
    problem.check(problem.run(precision="high", out_dtype=FP32))


def test_fp32_is_not_rounded_to_tf32(device):
    problem = Problem(Case("fp32", dtype=FP32, sizes=(4, 72, 40)), device, "triton", tokens=3)
    problem.limit = 1e-5
    problem.check(problem.run())


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("blocks", "fp8_block", experts={"block": (128, 24)}), "multiple of 16"),
        (Case("fp32-x", "mxfp4", FP32), "fp32"),
    ],
    ids=str,
)
def test_refusals_say_why(case, reason, device):
    with pytest.raises(ValueError, match=reason):
        Problem(case, device, "triton").run()
