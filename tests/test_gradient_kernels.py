"""The two GEMMs of training, where whole layers do not reach: every tile, every code, and far addresses."""

import pytest
import torch

import turnout
from turnout import Weight, reference, testing
from turnout.backends import Term
from turnout.backends.triton import gradient_tiles, steps
from turnout.device import Gpu, gpu_of
from turnout.prepare import pack

HOPPER_TILES = Gpu("tiles only", 90, 1, 0)


def sorted_plan(counts, device):
    ids = torch.tensor([expert for expert, count in enumerate(counts) for _ in range(count)], device=device)[:, None]
    return ids, turnout.plan(ids, len(counts), backend="torch")


@pytest.fixture(params=["portable", "hopper"])
def tiles(request, device, monkeypatch):
    """Each set of tiles, wherever it can run."""
    gpu = gpu_of(device)
    if request.param == "hopper" and gpu is not None and gpu.capability != 90:
        pytest.skip("needs SM90")
    look_up, chosen = gradient_tiles._look_up, HOPPER_TILES if request.param == "hopper" else None
    monkeypatch.setattr(gradient_tiles, "_look_up", lambda table, kind, gpu: look_up(table, kind, chosen))


@pytest.mark.parametrize("format", ["dense", "fp8_block", "mxfp4", "prepared"])
def test_transposed_products_over_several_tiles(format, tiles, device):
    weight = testing.random_weight(3, 192, 320, format=format.replace("prepared", "mxfp4"), device=device)
    ids, plan = sorted_plan([130, 0, 3], device)
    rows, out = testing.random_rows(133, 192, device=device), torch.empty(133, 320, device=device)
    steps.multiply((Term(rows, pack(weight) if format == "prepared" else weight),), plan, out, False, gpu_of(device))
    testing.assert_rows_close(out, reference.grouped_mm(rows, turnout.dequantize(weight).mT, ids))


@pytest.mark.parametrize("prepared", [False, True])
def test_mxfp4_is_read_exactly_at_any_scale(prepared, device):
    weight = testing.random_weight(1, 64, 128, format="mxfp4", device=device)
    weight.scale[0] += torch.arange(-96, 96, 3, device=device).to(torch.uint8)[:, None]
    rows, out = torch.eye(64, dtype=torch.bfloat16, device=device), torch.empty(64, 128, device=device)
    term = Term(rows, pack(weight) if prepared else weight)
    steps.multiply((term,), sorted_plan([64], device)[1], out, False, gpu_of(device))
    assert torch.equal(out, turnout.dequantize(weight)[0].float())


@pytest.mark.parametrize(("height", "width"), [(144, 272), (16, 144), (144, 1), (72, 200)])
def test_weight_gradients_over_several_tiles(height, width, tiles, device):
    ids, plan = sorted_plan([130, 0, 3], device)
    left, right = (testing.random_rows(133, size, device=device, seed=size) for size in (height, width))
    out = torch.empty(3, height, width, device=device)
    steps.sum_outer_products(left, right, plan, out, gpu_of(device))
    expected = torch.stack([left.double().where(ids == expert, 0).T @ right.double() for expert in range(3)])
    testing.assert_rows_close(out.flatten(1), expected.flatten(1), limit=1e-4)


def test_strides_beyond_int32(unpoisoned, device):
    """A wrapped offset lands in the lower half of the buffer, which nothing has written."""
    buffer = torch.empty(2**32 + 2**12, dtype=torch.bfloat16, device=device)

    def far(shape, strides, offset):
        return buffer.as_strided(shape, (2**30, *strides), 2**31 + offset)

    ids, plan = sorted_plan([1, 1, 1], device)
    rows = far((3, 16), (1,), 0).copy_(testing.random_rows(3, 16, device=device))
    weight = far((3, 16, 16), (16, 1), 256).copy_(testing.random_weight(3, 16, 16, device=device).data)
    out, gradient = torch.empty(3, 16, device=device), far((3, 16, 16), (16, 1), 1024).fill_(torch.nan)
    steps.multiply((Term(rows, Weight(weight)),), plan, out, False, gpu_of(device))
    steps.sum_outer_products(rows, rows, plan, gradient, gpu_of(device))
    testing.assert_rows_close(out, reference.grouped_mm(rows, weight.mT, ids))
    testing.assert_rows_close(gradient.flatten(1), (rows.double()[:, :, None] * rows.double()[:, None]).flatten(1))
