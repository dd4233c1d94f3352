"""The two GEMMs of training, where whole layers do not reach: every tile, every code, and far addresses."""

from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import FORMATS, input_major
from support.gradients import with_lora
from support.hardware import HOPPER
from turnout import Activation, Weight, reference, testing
from turnout.backends import Activating, ActivationGradients, Term
from turnout.backends.common.launch import record
from turnout.backends.triton import tiles as tile_table
from turnout.backends.triton import training
from turnout.convert.prepare import pack
from turnout.device import Gpu, gpu_of
from turnout.training.projection import PlannedOps, Projection, Target, padded_lora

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
    look_up, chosen = tile_table._look_up, HOPPER_TILES if request.param == "hopper" else None
    monkeypatch.setattr(tile_table, "_look_up", lambda table, kind, gpu: look_up(table, kind, chosen))


@pytest.mark.parametrize("format", ["dense", "fp8_block", "mxfp4", "prepared"])
def test_transposed_products_over_several_tiles(format, tiles, device):
    weight = testing.random_weight(3, 192, 320, format=format.replace("prepared", "mxfp4"), device=device)
    ids, plan = sorted_plan([130, 0, 3], device)
    rows, out = testing.random_rows(133, 192, device=device), torch.empty(133, 320, device=device)
    training.multiply((Term(rows, pack(weight) if format == "prepared" else weight),), plan, out, False, gpu_of(device))
    testing.assert_rows_close(out, reference.grouped_mm(rows, turnout.dequantize(weight).mT, ids))


def multiply_on_hopper(rows, weight, plan):
    from turnout.backends.gluon.hopper import training as hopper

    arguments = (Term(rows, weight),), plan, rows.new_empty(len(rows), weight.shape[2]), False, gpu_of(rows.device)
    with record() as launches:
        hopper.multiply(*arguments)
    assert "hopper_tiled_gemm" in [launch.name for launch in launches]
    hopper.multiply(*arguments)
    return arguments[2]


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("format", ["dense", "input_major", "fp8_block", "mxfp4"])
def test_hoppers_transposed_products_at_every_width(format, backend, device):
    for outputs, inputs in ((128 if format == "mxfp4" else 80, 128), (192, 320), (1536, 704), (1024, 512)):
        weight = testing.random_weight(9, outputs, inputs, format=format.replace("input_major", "dense"), device=device)
        weight = input_major(weight) if format == "input_major" else weight
        for counts in ([1, 0, 33, 5, 0, 0, 64, 2, 9], [130, 0, 3, 40, 90, 128, 160, 5000, 700]):
            ids, plan = sorted_plan(counts, device)
            rows = testing.random_rows(len(ids), outputs, device=device)
            expected = reference.grouped_mm(rows, turnout.dequantize(weight, dtype=torch.float32).mT, ids)
            testing.assert_rows_close(multiply_on_hopper(rows, pack(weight), plan), expected, limit=0.005)


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("format", FORMATS)
def test_hopper_adds_lora_at_every_width(format, backend, device):
    """MXFP4's scales go over 128, where a row's sum gets a factor that LoRA's share must not."""
    weight = testing.random_weight(9, 704, 576, format=format, device=device)
    if format == "mxfp4":
        weight.scale[:, ::3] += 12
    weight = with_lora(weight, 16)
    weight = replace(weight, lora=replace(weight.lora, scale=1024 if format == "mxfp4" else 1))
    for counts in ([1, 0, 33, 5, 0, 0, 64, 12, 20], [130, 0, 3, 40, 90, 128, 160, 3000, 12]):
        (ids, plan), target = sorted_plan(counts, device), Target(backend, gpu_of(device))
        projection = Projection(pack(weight), padded_lora(weight, torch.bfloat16), PlannedOps(plan, target))
        x, upstream = (testing.random_rows(len(ids), size, device=device) for size in (576, 704))
        with record() as launches:
            projection.forward(x, x.dtype)
        assert [launch.name for launch in launches].count("dgrad_gemm") == 1
        expected = reference.grouped_mm(x.requires_grad_(), weight, ids)
        testing.assert_rows_close(projection.forward(x.detach(), x.dtype)[0], expected.detach())
        of_x = projection.routes.multiply(*projection.terms(upstream, projection.low_gradient(upstream)))
        testing.assert_rows_close(of_x, torch.autograd.grad(expected, x, upstream.double())[0].double())


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize(("dtype", "is_gated"), [(torch.bfloat16, True), (torch.float16, False)])
def test_hopper_takes_a_gradient_through_the_activation_at_every_width(dtype, is_gated, backend, device):
    """The sizes end in each warpgroup's share of each half. The last expert is held elsewhere, and its rows are NaN."""
    from turnout.backends.gluon.hopper import training as hopper

    few, some, many = [1, 0, 33, 5, 0, 64, 7], [130, 0, 3, 40, 90, 160, 9], [130, 0, 3, 161, 700, 2000, 6]
    for size, counts in ((80, some), (176, few), (304, some), (320, few), (496, some), (768, many), (304, many)):
        ids = torch.repeat_interleave(torch.tensor(counts))
        ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 2).to(device)
        plan, is_held = turnout.plan(ids, 6, backend="torch"), ids.flatten() < 6
        weight = testing.random_weight(6, 192, size, dtype=dtype, device=device)
        upstream = testing.random_rows(len(ids), 192, dtype=dtype, device=device)
        weights = testing.random_rows(len(ids), 2, dtype=torch.float32, device=device, seed=1)
        kept = testing.random_rows(ids.numel(), 2 * size, dtype=dtype, device=device, seed=2)
        kept[~is_held] = torch.nan
        (gate, up), (of_gate, of_up) = kept.chunk(2, 1), (kept.new_empty(len(kept), size) for _ in range(2))
        work = Activating(gate if is_gated else None, up, Activation("silu"), weights, torch.empty_like(of_up))
        gradients = ActivationGradients(of_gate if is_gated else None, of_up, torch.empty_like(weights))
        assert hopper.multiply_and_activate(Term(upstream, weight), work, gradients, plan, gpu_of(device))

        leaves = [each.double().requires_grad_() for each in (gate, up, weights)]
        silu = torch.nn.functional.silu
        value = (silu(leaves[0]) * leaves[1] if is_gated else silu(leaves[1])) * leaves[2].view(-1, 1)
        value.backward(reference.grouped_mm(upstream, weight.data.mT, ids.where(ids < 6, -1)).view_as(value).double())
        pairs = [(work.out, value.detach()), (of_up, leaves[1].grad)] + [(of_gate, leaves[0].grad)] * is_gated
        for found, expected in pairs:
            testing.assert_rows_close(found[is_held], expected[is_held], limit=0.006)
        expected = leaves[2].grad.where(ids < 6, 0)
        assert (gradients.weights - expected).abs().max() <= 0.006 * expected.abs().max()
        assert not gradients.weights[ids == 6].any()


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_hoppers_weight_gradients(dtype, backend, device):
    """Rows that no expert here has are NaN. Every second output is stored input-major."""
    from turnout.backends.gluon.hopper import training as hopper

    counts = torch.tensor([130, 0, 3, 32, 33, 128, 1, 2500, 257, 0, 100])  # the last is held elsewhere
    ids = torch.repeat_interleave(counts)[torch.randperm(3184, generator=torch.Generator().manual_seed(0))]
    plan = turnout.plan(ids.view(-1, 4).to(device), 10, backend="torch")
    for turn, (height, width) in enumerate(((128, 256), (272, 336), (768, 1536), (1280, 704), (560, 272))):
        left = testing.random_rows(3184, height, dtype=dtype, device=device)
        right = testing.random_rows(796, width, dtype=dtype, device=device, seed=1)
        left[ids == 10] = torch.nan
        out = left.new_empty(10, width, height).mT if turn % 2 else left.new_empty(10, height, width)
        with record() as launches:
            hopper.wgrad(left, right, plan, out, gpu_of(device))
        assert [launch.name for launch in launches] == ["hopper_wgrad_gemm"]
        hopper.wgrad(left, right, plan, out, gpu_of(device))
        rights = right.double().repeat_interleave(4, 0)
        expected = torch.stack([left[ids == expert].double().T @ rights[ids == expert] for expert in range(10)])
        testing.assert_rows_close(out.flatten(0, 1), expected.flatten(0, 1), limit=0.004)


@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_hopper_decodes_each_transposed_weight_exactly(format, backend, device):
    weight = testing.random_weight(1, 192, 320, format=format, device=device)
    if format == "mxfp4":
        weight.scale[0] += torch.arange(-96, 96, device=device).to(torch.uint8)[:, None]
    rows, plan = torch.eye(192, dtype=torch.bfloat16, device=device), sorted_plan([192], device)[1]
    expected = turnout.dequantize(weight, dtype=torch.float32)[0].bfloat16()
    assert torch.equal(multiply_on_hopper(rows, pack(weight), plan), expected)
    if format == "mxfp4":
        weight.scale[0, 7, 0] = 255
        assert multiply_on_hopper(rows, pack(weight), plan)[7, :32].isnan().all()


@pytest.mark.parametrize("prepared", [False, True])
def test_mxfp4_is_read_exactly_at_any_scale(prepared, device):
    weight = testing.random_weight(1, 64, 128, format="mxfp4", device=device)
    weight.scale[0] += torch.arange(-96, 96, 3, device=device).to(torch.uint8)[:, None]
    rows, out = torch.eye(64, dtype=torch.bfloat16, device=device), torch.empty(64, 128, device=device)
    term = Term(rows, pack(weight) if prepared else weight)
    training.multiply((term,), sorted_plan([64], device)[1], out, False, gpu_of(device))
    assert torch.equal(out, turnout.dequantize(weight)[0].float())


@pytest.mark.parametrize(("height", "width"), [(144, 272), (16, 144), (144, 1), (72, 200)])
def test_weight_gradients_over_several_tiles(height, width, tiles, device):
    ids, plan = sorted_plan([130, 0, 3], device)
    left, right = (testing.random_rows(133, size, device=device, seed=size) for size in (height, width))
    out = torch.empty(3, height, width, device=device)
    training.wgrad(left, right, plan, out, gpu_of(device))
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
    training.multiply((Term(rows, Weight(weight)),), plan, out, False, gpu_of(device))
    training.wgrad(rows, rows, plan, gradient, gpu_of(device))
    testing.assert_rows_close(out, reference.grouped_mm(rows, weight.mT, ids))
    testing.assert_rows_close(gradient.flatten(1), (rows.double()[:, :, None] * rows.double()[:, None]).flatten(1))
