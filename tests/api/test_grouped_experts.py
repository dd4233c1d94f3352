from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import CASES, FP32, Case
from support.gradients import Training, assert_gradients_close, gradients
from support.pretend import pretend_gpu
from turnout import Routing, reference, testing

BY_NAME = {str(case): case for case in CASES}


def ends_of(counts, device):
    return torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)


def check_step(problem, counts, weighted=True, run=turnout.grouped_experts):
    """Rows beyond the counts are padding, and hold NaN."""
    x, used = problem.x, sum(counts)
    weights = testing.random_rows(len(x), 1, dtype=FP32, device=x.device, seed=5).abs() + 0.1
    x[used:], weights[used:] = torch.nan, torch.nan
    leaves = {"x": x.requires_grad_(), **problem.parameters} | (
        {"weights": weights.requires_grad_()} if weighted else {}
    )
    ids = [expert for expert, count in enumerate(counts) for _ in range(count)] + [-1] * (len(x) - used)
    routing = Routing(torch.tensor(ids, device=x.device)[:, None], weights if weighted else torch.ones_like(weights))
    expected = reference.apply_experts(x, routing, replace(problem.original, placement=None))

    options = problem.options | {
        "ends": ends_of(counts, x.device),
        "route_weights": weights[:, 0] if weighted else None,
    }
    actual = run(x, problem.experts, **options)
    with torch.no_grad():
        for each in actual, run(x, problem.experts, **options):
            testing.assert_rows_close(each, expected, limit=problem.limit)
    found = gradients(actual, leaves)
    assert_gradients_close(found, gradients(expected, leaves))
    return found


@pytest.mark.parametrize(
    ("name", "rank", "weighted"),
    [
        ("bf16", 0, False),
        ("bf16", 0, True),
        ("bf16", 16, True),
        ("mxfp4-fp16-prepared", 0, True),
    ],
)
def test_outputs_and_gradients(name, rank, weighted, backend, device):
    case, scale = BY_NAME[name], 40 if device.type == "cuda" else 1
    counts = [scale * count for count in (5, 0, 9, 1, 0, 3)[: case.sizes[0]]]
    check_step(Training(case, device, backend, sum(counts) + 3, rank), counts, weighted)


@pytest.mark.parametrize("weight_on", ["output", "intermediate", "input"])
def test_a_share_with_biases_and_each_place_of_the_weight(weight_on, backend, device):
    case = Case("bias", sizes=(3, 256, 128), placement="range", experts={"bias": True, "weight_on": weight_on})
    check_step(Training(case, device, backend, tokens=14), [4, 0, 8])


@pytest.mark.parametrize("rows", [0, 5])
def test_no_row_has_an_expert(rows, backend, device):
    problem = Training(Case("bf16"), device, backend, rows)
    x = problem.x.fill_(torch.nan).requires_grad_()
    y = turnout.grouped_experts(x, problem.experts, ends=ends_of([0] * 6, device), backend=backend)
    assert y.shape == x.shape
    assert not any(each.any() for each in (y, *gradients(y, {"x": x, **problem.parameters}).values()))


def test_compiled_for_any_count(device):
    compiled = torch.compile(turnout.grouped_experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for last in 2, 7:
        with torch.compiler.set_stance("default" if last == 2 else "fail_on_recompile"):
            check_step(Training(Case("bf16"), device, tokens=13 + last), [3, 1, 0, 4, 3, last], run=compiled)


def test_it_agrees_with_three_grouped_products():
    experts, x, ends = testing.random_experts(3, 256, 128), testing.random_rows(20, 256), ends_of([7, 0, 13], "cpu")
    gate, up = (torch._grouped_mm(x, each.mT, offs=ends) for each in experts.gate_up.data.chunk(2, 1))
    expected = torch._grouped_mm(torch.nn.functional.silu(gate) * up, experts.down.data.mT, offs=ends)
    testing.assert_rows_close(turnout.grouped_experts(x, experts, ends=ends), expected)


def test_a_new_count_needs_no_new_script_and_nothing_is_added_up(unpoisoned):
    experts = testing.random_experts(16, 256, 256).map(lambda weight: weight.map(torch.Tensor.requires_grad_))
    ends, scripts = ends_of([300] * 16, "cpu"), []
    with pretend_gpu() as (library, started):
        for rows in 4801, 4800, 4999, 5008, 5555, 6144, 7001:
            x = torch.empty(rows, 256, dtype=torch.bfloat16, requires_grad=True)
            turnout.grouped_experts(x, experts, ends=ends).backward(torch.empty_like(x))
            scripts.append(library.count)
    assert scripts[-1] == scripts[1] > 0
    assert not any(name.startswith("combine_routes") for name, *_ in started)


def test_explain_and_warmup_take_its_arguments(device):
    problem, ends = Training(Case("bf16"), device), ends_of([3] * 6, device)
    explanation = turnout.explain(problem.x, problem.experts, ends=ends, backend="triton")
    assert explanation.kept_bytes == len(problem.x) * 256 * 2  # gate and up, as the fused kernels keep them
    assert (
        turnout.warmup(turnout.grouped_experts, problem.x, problem.experts, ends=ends, backend="torch", max_tokens=8)
        == 0
    )


@pytest.mark.gpu
def test_the_host_never_waits(device):
    problem, ends = Training(Case("bf16"), device, tokens=300), ends_of([50] * 6, device)
    x = problem.x.requires_grad_()
    try:
        for mode in "default", "error":
            torch.cuda.set_sync_debug_mode(mode)
            turnout.grouped_experts(x, problem.experts, ends=ends).backward(x.detach())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


def test_bad_input():
    experts, x, ends = testing.random_experts(3, 64, 32), testing.random_rows(9, 64), ends_of([3, 3, 3], "cpu")
    for changes, error in [
        ({"ends": ends.long()}, "ends: expected dtype torch.int32"),
        ({"ends": ends[:2]}, r"ends: expected shape \[3\]"),
        ({"ends": [3, 6, 9]}, "ends: expected a tensor"),
        ({"ends": ends.to("meta")}, "ends: expected device cpu"),
        ({"route_weights": torch.ones(9, 1)}, r"route_weights: expected shape \[9\]"),
        ({"x": x[None]}, r"x: expected shape \[R, 64\]"),
        ({"x": x.float()}, "x: expected dtype torch.bfloat16"),
        ({"experts": experts.down}, "experts: expected an Experts"),
        ({"experts": replace(experts, shared=testing.random_experts(1, 64, 32))}, "experts.shared: expected None"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            turnout.grouped_experts(**{"x": x, "experts": experts, "ends": ends} | changes)
