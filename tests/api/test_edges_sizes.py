"""Index width, grids, and the limits on sizes."""

import fcntl
from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import FORMATS, FP32, Case, Problem, plain, small
from support.compiler import GPUS
from support.gradients import Training, assert_gradients_close, gradients
from support.layouts import FarApart, with_tensors
from turnout import Experts, Plan, Router, Routing, Weight, reference, testing
from turnout.backends.common.launch import record
from turnout.convert.prepare import pack
from turnout.dispatch.checks import MAX_ROUTES, MAX_VALUES
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import launches
from turnout.training import gradients as find_gradients
from turnout.weights import MAX_MATRIX, MAX_SIDE

META = torch.device("meta")


@pytest.fixture
def gigabytes(unpoisoned, tmp_path_factory):
    """Workers share a GPU, so the tests that fill much of it take turns."""
    with open(tmp_path_factory.getbasetemp().parent / "gigabytes.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.mark.parametrize("format", FORMATS)
def test_tokens_and_experts_beyond_32_bit_offsets(format, backend, device, gigabytes):
    problem = Problem(small(format, backend, device), device, backend, tokens=5)
    problem.logits[:, -1] += 10
    far = FarApart(device)
    experts = with_tensors(problem.experts, lambda data: far(data, 0), lambda other: far(other, 0))
    x, logits, out = far(problem.x, 0), far(problem.logits, 0), FarApart(device)(problem.x, 0)
    expected = reference.moe(*problem.args[:3], problem.original)
    for rows in (slice(None), slice(None, None, 4)):  # two tokens are streamed on Hopper, and their stride is int64
        actual = turnout.moe(x[rows], logits[rows], problem.router, experts, out=out[rows].zero_(), **problem.options)
        testing.assert_rows_close(actual, expected[rows], limit=problem.limit)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("format", FORMATS)
def test_any_axis_beyond_32_bit_offsets(format, axis, device, gigabytes):
    experts = {"bias": True} | ({"block": (32, 32)} if format == "fp8_block" else {})
    case = Case(
        format,
        format,
        sizes=(3, 288 if device.type == "cuda" else 96, 96),
        router=Router(3),
        experts=experts,
        inputs=("x_scale",),
    )
    problem, far = Problem(case, device, tokens=3), FarApart(device)
    routing = turnout.route(problem.logits, problem.router, backend="torch")
    expected = reference.apply_experts(problem.x, routing, problem.original, **problem.tensors)

    def spread(tensor):
        return far(tensor, axis)

    args = spread(problem.x), Routing(spread(routing.expert_ids), spread(routing.weights))
    args += (with_tensors(problem.experts, spread, spread),)
    options = {"x_scale": spread(problem.tensors["x_scale"]), "precision": "high"}
    out = FarApart(device)(expected.float(), axis)
    for backend in ("torch", "triton"):
        testing.assert_rows_close(turnout.apply_experts(*args, **options, out=out.zero_(), backend=backend), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("which", ["x_scale", "scale", "bias"])
def test_scales_and_biases_beyond_32_bit_offsets_on_the_best_backend(which, device, gigabytes):
    """All else is as the Hopper backend likes it, so it must either decline or be right."""
    case = Case("fp8", "fp8_block", sizes=(3, 512, 512), experts={"bias": True}, inputs=("x_scale",))
    for tokens, axis in ((3, 0), (3, 1), (3, 2), (9, 0), (9, 1), (9, 2)):
        problem, far = Problem(case, device, tokens=tokens), FarApart(device)
        tensors, gate_up = problem.tensors, problem.experts.gate_up
        if which == "x_scale":
            tensors = {"x_scale": far(tensors["x_scale"], axis)}
        else:
            gate_up = replace(gate_up, **{which: far(getattr(gate_up, which), axis)})
        problem.check(turnout.moe(*problem.args[:3], replace(problem.experts, gate_up=gate_up), **tensors))
        del far, tensors, gate_up


@pytest.mark.parametrize("axis", [0, 2])
def test_gradients_beyond_32_bit_offsets(axis, device, gigabytes):
    case = Case("far", sizes=(3, 64, 32), router=Router(3), experts={"bias": True})
    problem, far = Training(case, device, tokens=3, rank=16), FarApart(device)

    def spread(tensor):
        return far(tensor, axis).requires_grad_()

    x, logits, experts = spread(problem.x), spread(problem.logits), with_tensors(problem.experts, spread, spread)
    leaves = {"x": x, "logits": logits, "gate_up": experts.gate_up.data, "bias": experts.down.bias}
    leaves |= {"down": experts.down.data, "a": experts.down.lora.a, "b": experts.gate_up.lora.b}
    expected = gradients(reference.moe(x, logits, problem.router, experts), leaves)
    for backend in ("torch", "triton"):
        actual = gradients(turnout.moe(x, logits, problem.router, experts, backend=backend), leaves)
        assert_gradients_close(actual, expected)


@pytest.mark.gpu
def test_163840_tokens_of_qwen3(kernel_backend, device, gigabytes):
    """The routes' outputs hold more than 2^31 values, and are more than 65535 rows."""
    experts, router = testing.random_experts(128, 2048, 768, device=device), Router(8)
    x, logits = (
        testing.random_rows(163840, 2048, device=device),
        testing.random_rows(163840, 128, device=device, seed=1),
    )

    def run(tokens):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = turnout.moe(x[:tokens], logits[:tokens], router, experts, backend=kernel_backend)
        return out, torch.cuda.max_memory_allocated() - before

    small = run(16384)[1]
    torch.cuda.empty_cache()
    actual, large = run(163840)
    assert small < large <= 11 * small
    torch.cuda.empty_cache()
    for rows, its_logits, its_actual in zip(x.split(32768), logits.split(32768), actual.split(32768), strict=True):
        testing.assert_rows_close(its_actual, reference.moe(rows, its_logits, router, experts))


@pytest.mark.gpu
def test_more_routes_than_a_second_grid_axis_holds(backend, device):
    problem = Problem(replace(plain("dense", backend), sizes=(8, 256, 128), router=Router(8)), device, backend, 8193)
    problem.check(problem.run())


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def layer_call(tokens, top_k, hidden, intermediate, format="dense", **options):
    routing = Routing(meta(tokens, top_k, dtype=torch.int32), meta(tokens, top_k, dtype=FP32))
    experts = testing.random_experts(1024, hidden, intermediate, format=format, device=META)
    return describe(turnout.apply_experts, meta(tokens, hidden), routing, experts, **options)


LARGEST = [
    (MAX_ROUTES, 1, 128, 128),
    (MAX_ROUTES // 1024, 1024, 128, 128),
    (MAX_VALUES // 160, 1, 160, 32),
    (MAX_VALUES // MAX_SIDE, 1, MAX_SIDE, MAX_MATRIX // MAX_SIDE // 2),
    (MAX_VALUES // MAX_SIDE * 2, 1, MAX_MATRIX // MAX_SIDE, MAX_SIDE // 2),
]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sizes", LARGEST, ids=str)
def test_the_largest_calls_fit_a_grid_and_one_more_token_is_refused(sizes, format):
    tokens, *rest = sizes
    call = layer_call(*sizes, format, backend="triton", batch_invariant=True)
    with record() as backward:
        wanted = [call.x, *([call.experts.gate_up.data, call.experts.down.data] if format == "dense" else [])]
        find_gradients(call, wanted, call.x, [], GPUS[90])
    forward = launches(call, GPUS[90], tokens)
    assert forward and backward and all(0 < launch.programs < 2**31 for launch in forward + backward)
    with pytest.raises(ValueError, match=r"expected at most \d+ routes"):
        layer_call(tokens + 1, *rest, format)


def test_a_batch_that_is_cut_into_chunks_may_hold_more_values():
    with pytest.raises(ValueError, match="x: expected at most 19173961 routes, for rows of 7168 values, got 33554432"):
        layer_call(2**22, 8, 7168, 2048)
    assert layer_call(2**22, 8, 7168, 2048, max_scratch_bytes=2**32).x.shape[0] == 2**22


def test_sizes_past_the_limits_are_refused():
    ids, ends = meta(2**20, 2, dtype=torch.int32), meta(1, dtype=torch.int32)
    vast = meta(2**30, 2, dtype=torch.int32)
    plan = Plan(meta(2, dtype=torch.int32), vast.view(-1), vast)
    shared = Experts(meta(1, 2**19, 16), meta(1, 16, 2**18))
    experts, routing = Experts(meta(1, 32, 16), meta(1, 16, 16), shared=shared), Routing(ids, ids.float())
    for message, call in (
        ("data: expected at most 1048576 outputs and inputs", lambda: Weight(meta(1, MAX_SIDE + 1, 1))),
        ("data: expected at most 1048576 outputs and inputs", lambda: Weight(meta(1, 1, MAX_SIDE + 1))),
        (r"2147483648 values for each expert, got \[1, 65536, 32769\]", lambda: Weight(meta(1, 2**16, 2**15 + 1))),
        ("down: expected at most 1024 experts, got 1025", lambda: Experts(meta(1025, 2, 1), meta(1025, 1, 1))),
        ("weight: expected at most 1024 experts", lambda: turnout.grouped_mm(meta(2**20, 1), meta(1025, 1, 1), ids)),
        ("x: expected at most 1048576 routes", lambda: turnout.grouped_mm(meta(2**20, 1), meta(1, 2**17, 1), ids)),
        ("x: expected at most 1073741824 routes", lambda: turnout.grouped_mm(meta(2**31, 1), meta(1, 1, 1), ends=ends)),
        ("routes: expected at most 1073741824 routes", lambda: turnout.grouped_mm(meta(2**30, 1), meta(1, 1, 1), plan)),
        ("logits: expected at most 1073741824 routes", lambda: turnout.route(meta(2**29 + 1, 8), Router(2))),
        ("top_k: expected 1 to 1024, got 1025", lambda: Router(1025)),
        ("1 to 1024 experts per token, got 1025", lambda: turnout.plan(meta(1, 1025, dtype=torch.int32), 4)),
        ("for rows of 262144 values", lambda: turnout.apply_experts(meta(2**20, 16), routing, experts)),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_prepared_weights_in_another_memory_format_are_refused():
    weight = pack(testing.random_weight(2, 64, 128, format="mxfp4"))
    for name in ("data", "scale"):
        with pytest.raises(ValueError, match=f"{name}: expected contiguous strips"):
            replace(weight, **{name: getattr(weight, name).contiguous(memory_format=torch.channels_last)})
