"""Padding, empty and skewed batches, zeros, odd sizes and layouts."""

from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import FORMATS, FP32, Case, Problem, plain, routing_of, small
from support.gradients import Training, assert_gradients_close, gradients
from support.layouts import laid_out, with_tensors
from turnout import Experts, Routing, Weight, reference, testing
from turnout.convert.prepare import pack
from turnout.dispatch.selection import GLUON
from turnout.parallel import Share, shard

BOTH_PATHS = [2, pytest.param(8, marks=pytest.mark.compiled)]  # the Hopper backend streams 2 tokens, and tiles 8


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("real", "tokens"), [pytest.param(1, 2, marks=pytest.mark.compiled), (5, 8)])
def test_nan_and_infinite_padding_shares_experts_with_real_rows(real, tokens, format, backend, device):
    problem = Problem(small(format, backend, device), device, backend, tokens)
    routing = routing_of([[0, 5]] * tokens, device)
    problem.x[real:] = 0
    clean = problem.apply(routing)
    problem.check_applied(clean, routing)
    for value in (torch.nan, torch.inf):
        problem.x[real:] = routing.weights[real:] = value
        assert torch.equal(problem.apply(routing)[:real], clean[:real])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", BOTH_PATHS)
def test_an_expert_of_nan_spoils_only_its_own_tokens(tokens, format, backend, device):
    problem = Problem(small(format, backend, device), device, backend, tokens)
    routing = routing_of([[0, 2], [1, 2]] * (tokens // 2), device)
    clean = problem.apply(routing)
    for weight in (problem.original.gate_up, problem.original.down):
        (weight.data if format == "dense" else weight.scale)[1::2] = 255 if format == "mxfp4" else torch.nan
    problem.experts = pack(problem.original) if problem.case.prepared else problem.original
    actual = problem.apply(routing)
    assert torch.equal(actual[0::2], clean[0::2]) and actual[1::2].isnan().all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32])
@pytest.mark.parametrize("repeats", [1, pytest.param(3, marks=pytest.mark.compiled)])
def test_ids_past_a_map_or_at_the_ends_of_their_type(repeats, dtype, backend, device):
    problem = Problem(replace(small("dense", backend, device), placement="map"), device, backend, 4 * repeats)
    problem.experts.placement.map[[0, 1, -1]] = torch.tensor([0, 1, 2], device=device)
    low, high = torch.iinfo(dtype).min or 2**31, torch.iinfo(dtype).max
    routing = routing_of([[0, -1], [-1, -1], [16, 1], [low, high]] * repeats, device, dtype)
    actual = problem.apply(routing)
    problem.check_applied(actual, routing)
    assert (actual != 0).any(1).tolist() == [True, False, True, False] * repeats


@pytest.mark.parametrize(
    "counts", [pytest.param([0] * 5 + [1024], marks=pytest.mark.compiled), [1] * 6, [128, 130, 65, 0, 0, 0]], ids=str
)
def test_skewed_counts_with_one_route_a_token(counts, backend, device):
    ids = torch.repeat_interleave(torch.tensor(counts))[:, None]
    case = plain("dense", backend) if device.type == "cuda" else Case("narrow", sizes=(6, 32, 32))
    problem, routing = Problem(case, device, backend, len(ids)), routing_of(ids, device)
    problem.check_applied(problem.apply(routing), routing)


@pytest.mark.parametrize("rows", [8, 16, 32])
def test_experts_with_less_than_a_tile_write_only_their_own_rows(rows, backend, device):
    weight, x = testing.random_weight(5, 192, 64, device=device), testing.random_rows(5 * rows, 64, device=device)
    ends, fenced = rows * torch.arange(1, 6, dtype=torch.int32, device=device), x.new_full((5 * rows + 320, 192), 7)
    actual = turnout.grouped_mm(x, weight, ends=ends, out=fenced[160:-160], backend=backend)
    testing.assert_rows_close(actual, reference.grouped_mm(x, weight, ends=ends))
    assert (fenced[:160] == 7).all() and (fenced[-160:] == 7).all()


def test_gradients_with_an_empty_expert_and_half_the_routes_elsewhere(backend, device):
    problem = Training(
        Case("bf16", sizes=(3, 256, 128) if device.type == "cuda" else (3, 64, 32)), device, backend, tokens=5
    )
    routing = routing_of([[0, 3], [-1, 0], [0, 4], [2, -1], [5, 2]], device)
    leaves = {"x": problem.x.requires_grad_(), "weights": routing.weights.requires_grad_()} | problem.parameters
    expected = gradients(reference.apply_experts(problem.x, routing, problem.experts), leaves)
    for _ in range(2):
        actual = gradients(problem.apply(routing), leaves)
        assert_gradients_close(actual, expected)
        assert not actual["0.data"][1].any() and not actual["1.data"][1].any()


@pytest.mark.parametrize("tokens", [0, 4])
def test_an_idle_rank_gets_gradients_of_zero(tokens, backend, device):
    problem = Training(replace(small("dense", backend, device), placement="range"), device, backend, tokens)
    problem.logits[:, 7:13] = -50
    assert [bool(gradient.any()) for gradient in problem.step().values()] == [False] * 4


@pytest.mark.parametrize("precision", ["fast", "high"])
@pytest.mark.parametrize("tokens", BOTH_PATHS)
def test_fp8_blocks_of_zeros_before_and_after_the_activation(tokens, precision, backend, device):
    problem = Problem(Case("fp8", "fp8_block", sizes=(2, 512, 512)), device, backend, tokens)
    problem.limit = testing.error_limit(problem.experts, precision=precision)
    routing = routing_of([[0, 1], [1, -1]] * (tokens // 2), device)
    problem.experts.gate_up.data.view(torch.uint8)[1, :512] = 0  # so all of this expert's intermediate is 0
    problem.x[:, 128:256] = problem.x[2::4] = 0
    actual = problem.apply(routing, precision=precision)
    problem.check_applied(actual, routing)
    assert actual[0].any() and not actual[1:4].any()


def test_shards_that_cut_through_fp8_blocks_add_up(backend, device):
    """With whole blocks if the backend is Hopper, which takes no others."""
    problem = Problem(Case("fp8", "fp8_block", sizes=(2, 128, 384), options={"precision": "high"}), device, backend, 5)
    parts = [shard(problem.experts, Share(rank, 2, split="intermediate", even=backend not in GLUON)) for rank in (0, 1)]
    problem.check(sum(turnout.moe(*problem.args[:3], part, **problem.options).float() for part in parts))


@pytest.mark.parametrize("intermediate", [128, 192, 384, 640])
def test_mxfp4_scales_of_any_width_end_at_nan_bytes(intermediate, backend, device):
    """The last expert is chosen, and only bytes of 255 follow its scales. A prepared width is a multiple of 64."""
    case = replace(plain("mxfp4", backend), sizes=(6, 192 if backend in GLUON else 160, intermediate))
    problem = Problem(case, device, backend)

    def fenced(scale):
        return torch.cat([scale, torch.full_like(scale, 255)])[: len(scale)]

    problem.experts = with_tensors(problem.experts, lambda data: data, fenced)
    for tokens in (2, 8) if device.type == "cuda" else (2,):
        problem.draw(tokens)
        routing = routing_of([[5, 5]] * tokens, device)
        problem.check_applied(problem.apply(routing), routing)


@pytest.mark.parametrize("tokens", BOTH_PATHS)
def test_strides_of_zero_and_experts_that_lie_between_each_others_rows(tokens, backend, device):
    problem = Problem(small("dense", backend, device), device, backend, tokens)
    problem.experts = with_tensors(
        problem.experts, lambda data: data.transpose(0, 1).contiguous().transpose(0, 1), None
    )
    problem.x, one = problem.x[:1].expand(tokens, -1), routing_of([[4, 1]], device)
    routing = Routing(one.expert_ids.expand(tokens, -1), one.weights[:, :1].expand(tokens, 2))
    problem.check_applied(problem.apply(routing), routing)


@pytest.mark.parametrize("tokens", BOTH_PATHS)
def test_rows_that_start_one_element_into_their_storage(tokens, backend, device):
    problem = Problem(small("dense", backend, device), device, backend, tokens)
    problem.x = laid_out(problem.x, "odd")
    problem.check(problem.run(out=laid_out(torch.zeros_like(problem.x), "odd")))


@pytest.mark.parametrize("flaw", ["1025", "offset", "one expert for all"])
def test_weights_that_gluon_cannot_read_are_declined_and_run_elsewhere(flaw, backend, device):
    problem = Problem(Case(flaw, sizes=(2, 1025 if flaw == "1025" else 64, 32)), device, backend, tokens=3)
    gate_up, down = problem.experts.gate_up.data, problem.experts.down.data
    if flaw == "offset":
        down = down.new_empty(down.numel() + 1)[1:].view_as(down).copy_(down)
    elif flaw == "one expert for all":
        down = down[:1].expand_as(down)
    problem.original = problem.experts = Experts(gate_up, Weight(down))
    if backend in GLUON:
        with pytest.raises(ValueError, match=f"{backend}: it needs"):
            problem.run()
        problem.backend = None
    problem.check(problem.run())


@pytest.mark.parametrize("tokens", BOTH_PATHS)
def test_routes_that_cancel_are_added_in_fp32_and_give_the_same_bits_each_time(tokens, backend, device, unpoisoned):
    """relu2(1) * 1 = 1 in one channel, so the three routes give 256, 1 and -256. In bf16, 256 + 1 is 256."""
    problem = Problem(plain("dense", backend), device, backend, tokens)
    gate_up, down = problem.experts.gate_up.data.zero_(), problem.experts.down.data.zero_()
    gate_up[:, 0, 0] = gate_up[:, 128, 0] = problem.x[:] = 1
    down[:3, :, 0] = torch.tensor([[256], [1], [-256]], device=device)
    problem.experts = replace(problem.experts, activation="relu2")
    ids = torch.tensor([[0, 1, 2]] * tokens, dtype=torch.int32, device=device)
    results = [problem.apply(Routing(ids, torch.ones_like(ids, dtype=FP32))) for _ in range(100 if ids.is_cuda else 1)]
    assert (torch.stack(results) == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 333])
def test_a_first_call_inside_a_graph_that_is_then_destroyed(tokens, kernel_backend, device, unpoisoned):
    """No other test has 11 experts, so nothing is yet cached for these shapes."""
    problem = Problem(Case("bf16", sizes=(11, 256, 128)), device, kernel_backend, tokens)
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = problem.run()
        problem.x.neg_()
        graph.replay()
        problem.check(out)
        del graph, out
        torch.cuda.empty_cache()
    problem.check(problem.run())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [30, 250, 3000])
def test_offsets_of_256_experts_are_right_every_time_on_dirty_memory(tokens, device, unpoisoned):
    ids = torch.randint(256, (200, tokens, 8), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    expected = torch.stack([each.flatten().bincount(minlength=256).cumsum(0) for each in ids])
    actual = [turnout.plan(each, 256).offsets[1:].long() for each in ids.to(device)]  # each reuses the last's memory
    assert torch.equal(torch.stack(actual).cpu(), expected)
