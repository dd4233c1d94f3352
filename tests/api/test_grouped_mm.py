import pytest
import torch

import turnout
from support.cases import FORMATS, FP16, FP32, input_major
from turnout import Placement, reference, testing
from turnout.convert.prepare import pack
from turnout.dispatch.selection import GLUON

EXPERTS, OUTPUTS, INPUTS, TOP_K = 5, 192, 320, 3


def weights(format, backend, device, **options):
    """The weight as the oracle reads it, and as the backend is given it."""
    weight = testing.random_weight(EXPERTS, OUTPUTS, INPUTS, format=format, device=device, **options)
    return weight, pack(weight) if backend in GLUON else weight


def random_ids(tokens, device, low=0, high=EXPERTS):
    return torch.randint(low, high, (tokens, TOP_K), generator=torch.Generator().manual_seed(tokens)).to(device)


def token_counts(device):
    return (1, 5, 70, 700) if device.type == "cuda" else (1, 30)


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_per_token(format, backend, device):
    original, weight = weights(format, backend, device)
    for tokens in token_counts(device):
        x, ids = testing.random_rows(tokens, INPUTS, device=device), random_ids(tokens, device, -1, EXPERTS + 1)
        actual = turnout.grouped_mm(x, weight, ids, backend=backend)
        assert actual.dtype == x.dtype
        testing.assert_rows_close(actual, reference.grouped_mm(x, original, ids), limit=testing.error_limit(original))


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_per_route_with_a_plan_weights_and_a_bias(format, backend, device):
    original, weight = weights(format, backend, device, bias=True, dtype=FP16)
    for tokens in token_counts(device):
        x = testing.random_rows(tokens * TOP_K, INPUTS, dtype=FP16, device=device)
        ids = random_ids(tokens, device, -1, EXPERTS + 1).to(torch.uint32)
        factors = testing.random_rows(TOP_K, tokens, dtype=FP32, device=device, seed=1).T
        plan, out = turnout.plan(ids, EXPERTS, backend=backend), x.new_empty(len(x), OUTPUTS, dtype=FP32)
        options = {"route_weights": factors, "out": out, "precision": "high", "backend": backend}
        assert turnout.grouped_mm(x, weight, plan, **options) is out
        testing.assert_rows_close(out, reference.grouped_mm(x, original, ids, route_weights=factors))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("ends", [[3, 3, 20, 21, 150], [0, 0, 0, 7, 7], [0, 0, 0, 0, 0]], ids=["full", "few", "none"])
def test_sorted_rows(format, ends, backend, device):
    original, weight = weights(format, backend, device)
    x, ends = testing.random_rows(150, INPUTS, device=device), torch.tensor(ends, dtype=torch.int32, device=device)
    x[ends[-1] :] = torch.nan
    actual = turnout.grouped_mm(x, weight, ends=ends, backend=backend)
    expected = reference.grouped_mm(x, original, ends=ends)
    testing.assert_rows_close(actual, expected, limit=testing.error_limit(original))


def test_the_oracle_agrees_with_pytorch_on_sorted_rows():
    weight, x = testing.random_weight(EXPERTS, OUTPUTS, INPUTS), testing.random_rows(40, INPUTS)
    ends = torch.tensor([3, 3, 20, 21, 40], dtype=torch.int32)
    expected = reference.grouped_mm(x, weight, ends=ends)
    testing.assert_rows_close(torch._grouped_mm(x, weight.data.mT, offs=ends), expected)


def test_fp8_rows(backend, device):
    weight, _ = weights("fp8_block", backend, device)
    (x, scale), ids = testing.random_fp8_rows(30, INPUTS, device=device), random_ids(30, device)
    actual = turnout.grouped_mm(x, weight, ids, x_scale=scale, backend=backend)
    assert actual.dtype == torch.bfloat16
    testing.assert_rows_close(actual, reference.grouped_mm(x, weight, ids, x_scale=scale))


@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_input_major_weights(format, device):
    weight = input_major(weights(format, "triton", device)[0])
    x, ids = testing.random_rows(9, INPUTS, device=device), random_ids(9, device)
    actual = turnout.grouped_mm(x, weight, ids, backend="triton")
    testing.assert_rows_close(actual, reference.grouped_mm(x, weight, ids))


def test_strict_mode_tells_invalid_ids_from_those_held_elsewhere(backend, device):
    weight, _ = weights("dense", backend, device)
    x, status = testing.random_rows(2, INPUTS, device=device), torch.zeros(1, dtype=torch.int32, device=device)

    def run(ids):
        plan = turnout.plan(ids, EXPERTS, placement=Placement(total=12, offset=4), backend=backend)
        return turnout.grouped_mm(x, weight.data, plan, status=status, backend=backend)

    ids = torch.tensor([[4, 0, 8], [11, 6, 5]], device=device)
    clean = run(ids)
    testing.assert_rows_close(clean, reference.grouped_mm(x, weight, ids - 4))
    assert status.item() == 0

    ids[1, 0] = 12
    actual = run(ids)
    assert status.item() == 1 and actual[3].isnan().all()
    assert torch.equal(actual[:3], clean[:3]) and torch.equal(actual[4:], clean[4:])


def test_zero_tokens(backend, device):
    weight, _ = weights("dense", backend, device)
    x, ids = testing.random_rows(0, INPUTS, device=device), random_ids(0, device)
    plan = turnout.plan(ids, EXPERTS, backend=backend)
    assert plan.offsets.tolist() == [0] * (EXPERTS + 1)
    for routes in (ids, plan):
        assert turnout.grouped_mm(x, weight, routes, backend=backend).shape == (0, OUTPUTS)


def test_a_plan_is_a_stable_sort(backend, device):
    ids = torch.tensor([[5, 4], [9, 5], [0, 4]], device=device)
    plan = turnout.plan(ids, 3, placement=Placement(total=8, offset=3), backend=backend)
    assert plan.offsets.tolist() == [0, 0, 2, 4]
    assert plan.routes[:4].tolist() == [1, 5, 0, 3]
    assert plan.rows.tolist() == [[2, 0], [-2, 3], [-1, 1]]
