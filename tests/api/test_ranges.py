"""Values at the ends of what a dtype or an approximation can hold."""

from dataclasses import replace

import pytest
import torch

from support.cases import FORMATS, FP16, FP32, Case, Problem, has_packed_form
from support.gradients import Training, assert_gradients_close, gradients
from turnout import Activation, reference, testing
from turnout.convert.prepare import pack
from turnout.dispatch.selection import GLUON

HIGH = {"precision": "high"}


def huge(format, backend, **options):
    """Gate and up fit fp16, and their product does not."""
    prepared = has_packed_form(format) and backend in GLUON
    return Case(format, format, FP16, (3, 512, 512), gain=300, options=options, prepared=prepared)


def shrink_down(problem):
    """So that the result fits fp16."""
    down = problem.original.down
    if down.global_scale is not None or down.scale is None:
        (down.data if down.scale is None else down.global_scale).detach().div_(64)
    elif down.scale.is_floating_point():
        down.scale.div_(64)
    else:
        down.scale.sub_(6)
    problem.experts = pack(problem.original) if problem.case.prepared else problem.original


@pytest.mark.parametrize("format", FORMATS)
def test_high_precision_never_overflows_an_fp16_intermediate(format, backend, device):
    problem = Problem(huge(format, backend, **HIGH), device, backend, tokens=40 if device.type == "cuda" else 2)
    shrink_down(problem)
    problem.check(problem.run())


@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_formats_of_bf16_models_never_overflow_it(format, tokens, backend, device):
    problem = Problem(huge(format, backend), device, backend, tokens=tokens)
    shrink_down(problem)
    problem.check(problem.run())


@pytest.mark.parametrize("out_dtype", [FP32, torch.bfloat16])
def test_routes_do_not_overflow_fp16_on_their_way_to_a_wider_result(out_dtype, backend, device):
    problem = Problem(huge("fp8_block", backend, out_dtype=out_dtype), device, backend, tokens=5)
    result = problem.run()
    assert result.abs().max() > 65504
    problem.check(result)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(("format", "precision"), [("dense", "high"), ("fp8_block", "fast"), ("mxfp4", "fast")])
def test_fp16_overflows_no_sooner_with_gradients(format, precision, rank, backend, device):
    case = replace(
        huge(format, backend, precision=precision), sizes=(3, 512, 512) if device.type == "cuda" else (2, 128, 128)
    )
    assert_a_huge_step_is_right(Training(case, device, backend, rank=rank))


def test_in_pytorch_that_holds_at_either_precision(device):
    assert_a_huge_step_is_right(Training(huge("dense", "torch"), device, "torch"))


def assert_a_huge_step_is_right(problem):
    shrink_down(problem)
    if (lora := problem.original.down.lora) is not None:
        lora.b.detach().div_(64)
    leaves, upstream = problem.leaves, testing.random_rows(*problem.x.shape, dtype=FP16, device=problem.device) / 512
    actual, expected = problem.run(), reference.moe(*problem.args[:3], problem.original)
    testing.assert_rows_close(actual.detach(), expected.detach(), limit=problem.limit)
    assert_gradients_close(gradients(actual, leaves, upstream), gradients(expected, leaves, upstream.double()))


@pytest.mark.parametrize("tokens", [2, 21])
@pytest.mark.parametrize(("activation", "gate"), [("silu", -25), ("gpt_oss", -12), ("gelu_tanh", -6), ("gelu", -7)])
def test_gates_far_below_zero(activation, gate, tokens, backend, device):
    case = Case(activation, experts={"bias": True, "activation": activation}, gain=0.25)
    problem = Problem(case, device, backend, tokens)
    problem.experts.gate_up.bias[:, :128] = gate
    problem.experts.down.bias.zero_()
    problem.check(problem.run())


@pytest.mark.parametrize("tokens", [2, 21])
def test_each_expert_has_its_own_limit_alpha_and_beta(tokens, backend, device):
    table = torch.tensor([[0.5, 1, 0], [2, 1.7, 1], [torch.inf, 0.3, -2]] * 2, device=device)
    problem = Problem(
        Case("table", experts={"activation": "gpt_oss", "activation_table": table}), device, backend, tokens
    )
    for _ in range(2):
        problem.check(problem.run())
        table.copy_(table.roll(1, 0))
    table[:] = table.new_tensor([2, 1.25, 1])
    constants = replace(problem.experts, activation=Activation("gpt_oss", limit=2, alpha=1.25), activation_table=None)
    testing.assert_rows_close(problem.run(), reference.moe(*problem.args[:3], constants))
    problem.x.requires_grad_()
    with pytest.raises(NotImplementedError, match="activation_table"):
        problem.run().sum().backward()
