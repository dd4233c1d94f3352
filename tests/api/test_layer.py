from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import CASES, FORMATS, FP32, GPU_CASES, Case, Problem, plain, routing_of, token_counts
from turnout import Experts, Placement, Routing, Weight, reference, testing
from turnout.convert.prepare import pack

ALL_CASES = [*CASES, *(pytest.param(case, marks=pytest.mark.gpu) for case in GPU_CASES)]


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_matches_the_oracle(case, backend, device, subtests):
    problem = Problem(case, device, backend)
    if case.declines(backend):
        with pytest.raises(ValueError, match=f"backend: .* '{backend}', which cannot"):
            problem.run()
        return
    for tokens in token_counts(case, backend, device):
        with subtests.test(tokens=tokens):
            problem.draw(tokens)
            actual = problem.run()
            assert actual.dtype == case.options.get("out_dtype", case.dtype)
            problem.check(actual)


@pytest.mark.parametrize("format", FORMATS)
def test_every_number_of_rows_per_expert(format, backend, device):
    counts = torch.arange(301) if device.type == "cuda" else torch.tensor([0, 1, 15, 17, 0, 129])
    ids = torch.repeat_interleave(counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 2)
    case = plain(format, backend)
    case = replace(case, sizes=(len(counts), *case.sizes[1:]))
    problem, routing = Problem(case, device, backend, len(ids)), routing_of(ids, device)
    problem.check_applied(problem.apply(routing), routing)


@pytest.mark.parametrize("format", FORMATS)
def test_one_expert_takes_every_route(format, backend, device):
    tokens = 1024 if device.type == "cuda" else 40
    problem = Problem(plain(format, backend), device, backend, tokens)
    routing = routing_of(torch.full((tokens, 2), 5), device)
    problem.check_applied(problem.apply(routing), routing)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32])
def test_ids_that_are_not_here_add_nothing(dtype, backend, device):
    wraps_to_one = 2**32 + 1 if dtype == torch.int64 else 2**31 - 1
    problem = Problem(plain("dense", backend), device, backend, tokens=5)
    routing = routing_of([[0, -1], [-1, -1], [6, 1], [wraps_to_one, 7], [3, 3]], device, dtype)
    routing.weights[0, 1] = routing.weights[1, 0] = torch.nan
    actual = problem.apply(routing)
    problem.check_applied(actual, routing)
    assert (actual != 0).any(1).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize("tokens", [1, 21])
def test_no_token_has_an_expert_here(tokens, backend, device):
    problem = Problem(replace(plain("dense", backend), placement="range"), device, backend, tokens)
    problem.logits[:, :2] += 100
    assert not problem.run().any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [3, 21])
def test_nan_padding_rows_leave_the_others_alone(format, tokens, backend, device):
    problem = Problem(plain(format, backend), device, backend, tokens)
    real = tokens * 2 // 3
    problem.x[real:] = problem.logits[real:] = 0
    clean = problem.run()
    problem.check(clean)  # which holds the zero rows to exactly zero
    problem.x[real:] = problem.logits[real:] = torch.nan
    assert torch.equal(problem.run()[:real], clean[:real])


def test_zero_tokens(backend, device):
    problem = Problem(Case("shared", shared={"size": 64}), device, backend, tokens=0)
    routing = turnout.route(problem.logits, problem.router, backend=backend)
    assert (routing.expert_ids.shape, routing.expert_ids.dtype) == ((0, 2), torch.int32)
    assert (routing.weights.shape, routing.weights.dtype) == ((0, 2), FP32)
    for actual in (problem.run(), problem.run(max_scratch_bytes=0), problem.apply(routing)):
        assert (actual.shape, actual.dtype, actual.device) == ((0, 256), torch.bfloat16, device)


@pytest.mark.parametrize("tokens", [2, 21])
def test_strided_arguments(tokens, backend, device):
    problem = Problem(plain("dense", backend), device, backend, tokens)
    routing = turnout.route(problem.logits, problem.router, backend=backend)
    expected = problem.apply(routing)

    buffer = torch.full((tokens, 3 * 256), 7.0, dtype=torch.bfloat16, device=device)
    problem.x, out = buffer[:, :256].copy_(problem.x), buffer[:, 256:512]
    views = Routing(routing.expert_ids.repeat(1, 4)[:, :2], routing.weights.T.contiguous().T)
    assert problem.apply(views, out=out) is out
    assert torch.equal(out, expected)
    assert (buffer[:, 512:] == 7).all()


def test_unaligned_and_transposed_arguments_find_a_backend(device):
    problem = Problem(Case("bf16"), device, None if device.type == "cuda" else "triton")
    storage = problem.x.new_empty(problem.x.numel() + 1)
    problem.x = storage[1:].view_as(problem.x).copy_(problem.x)
    problem.logits = problem.logits.T.contiguous().T
    problem.check(problem.run(out=problem.x.new_empty(256, 21).T))


@pytest.mark.parametrize("tokens", [3, 21])
def test_strict_mode(tokens, backend, device):
    problem = Problem(replace(plain("dense", backend), placement="range"), device, backend, tokens)
    routing = routing_of(torch.arange(2 * tokens).view(-1, 2) * 5 % 16, device)
    status = torch.zeros(1, dtype=torch.int32, device=device)
    clean = problem.apply(routing, status=status)
    problem.check_applied(clean, routing)
    assert status.item() == 0  # experts that are held elsewhere are no error

    routing.expert_ids[0, 1], routing.expert_ids[2, 0] = 16, -1
    actual = problem.apply(routing, status=status)
    assert status.item() == 1
    assert actual[[0, 2]].isnan().all()
    assert torch.equal(actual[1], clean[1]) and torch.equal(actual[3:], clean[3:])

    routing.expert_ids.clamp_(0, 15)
    assert problem.apply(routing, status=status).isfinite().all()
    assert status.item() == 1  # only the caller clears it


def test_strict_mode_sees_a_bad_entry_in_a_table(backend, device):
    problem = Problem(plain("dense", backend), device, backend, tokens=3)
    status = torch.zeros((), dtype=torch.int32, device=device)
    actual = problem.run(expert_ids=torch.tensor([[0, 1], [2, 2**32], [4, 5]], device=device), status=status)
    assert status.item() == 1
    assert actual.isnan().all(1).tolist() == actual.isnan().any(1).tolist() == [False, True, False]


def test_shares_of_the_experts_add_up_to_the_layer(backend, device):
    problem = Problem(Case("scaled", router=turnout.Router(2, scale=2.5)), device, backend)
    gate_up, down = problem.experts.gate_up.data, problem.experts.down.data
    total = 0
    for first in (0, 3):
        share = Experts(gate_up[first : first + 3], down[first : first + 3], placement=Placement(total=6, offset=first))
        total += turnout.moe(*problem.args[:3], share, backend=backend).float()
    problem.check(total)


@pytest.mark.parametrize("shift", [20, 60])
def test_mxfp4_scales_beyond_128(shift, backend, device):
    """x shrinks by as much as the scales of gate and up grow, and some rows of down grow by as much again."""
    problem = Problem(plain("mxfp4", backend), device, backend)
    gate_up, down = problem.original.gate_up, problem.original.down
    gate_up.scale.add_(shift)
    gate_up.scale[:, :, 3] = 0
    down.scale[:, ::3] += shift
    assert gate_up.scale.max() > 128 and down.scale.max() > 128
    problem.x *= 2.0**-shift
    experts = pack(problem.original) if problem.case.prepared else problem.original
    actual = turnout.moe(*problem.args[:3], experts, backend=backend)
    expected = reference.moe(*problem.args[:3], problem.original)
    for columns in range(3):  # apart, or the large ones would hide the small
        testing.assert_rows_close(actual[:, columns::3], expected[:, columns::3])


def test_mxfp4_scale_255_is_nan_only_where_it_is_used(backend, device):
    problem = Problem(plain("mxfp4", backend), device, backend, tokens=3)
    problem.original.down.scale[4, 9, 1] = 255
    problem.experts = pack(problem.original) if problem.case.prepared else problem.original
    actual = problem.apply(routing_of([[0, 1], [2, 4], [3, 5]], device))
    assert actual.isnan().nonzero().tolist() == [[1, 9]]


def test_high_precision_holds_an_intermediate_that_overflows_fp16(backend, device):
    problem = Problem(Case("high", "fp8_block", options={"precision": "high"}), device, backend)
    gate_up = problem.original.gate_up
    large = Weight(gate_up.data, "fp8_block", scale=gate_up.scale * -3000)
    problem.original = problem.experts = replace(problem.original, gate_up=large)
    problem.check(problem.run())


@pytest.mark.parametrize("format", FORMATS)
def test_batch_invariance(format, backend, device):
    problem = Problem(plain(format, backend), device, backend, tokens=700 if device.type == "cuda" else 35)
    options = {"backend": backend, "batch_invariant": True, "out_dtype": FP32}
    whole = problem.run(**options)
    problem.check(whole)
    for rows in (slice(0, 1), slice(16, 17), slice(16, 35)):
        part = turnout.moe(problem.x[rows], problem.logits[rows], problem.router, problem.experts, **options)
        assert torch.equal(part, whole[rows])


def test_autocast_changes_nothing_for_tensors_of_its_dtype(device):
    problem = Problem(Case("bf16"), device, "torch")
    with torch.autocast(device.type, torch.bfloat16):
        actual = problem.run()
    assert torch.equal(actual, problem.run())


def test_fp32_stays_fp32(device):
    problem = Problem(Case("fp32", dtype=FP32), device, "torch")
    assert testing.row_errors(problem.run(), reference.moe(*problem.args)).max() < 1e-5
