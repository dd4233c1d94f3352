import pytest
import torch

import turnout
from support.cases import CASES, Case, Problem, plain
from support.compiler import GPUS
from support.gradients import Training, adapted
from turnout.backends.common.launch import record
from turnout.dryrun.explain import explain_for
from turnout.dryrun.meta import describe

CPU = torch.device("cpu")


def explain_on(capability, case):
    problem = Problem(case, CPU)
    return explain_for(describe(turnout.moe, *problem.args, **problem.options), GPUS[capability])


def test_a_cpu_uses_pytorch():
    problem = Problem(Case("shared", shared={"size": 64}), CPU)
    report = turnout.explain(*problem.args)
    assert (report.backend, report.shared_backend, report.declined, report.kernels) == ("torch", "torch", {}, ())
    assert str(report).splitlines()[:2] == ["backend     torch", "shared      torch"]


def test_it_lists_kernels_and_writes_nothing(kernel_backend, device):
    problem = Problem(plain("dense", kernel_backend), device, kernel_backend)
    out, routing = torch.ones_like(problem.x), turnout.route(problem.logits, problem.router)
    for args in (problem.args, (problem.x, routing, problem.experts)):
        report = turnout.explain(*args, out=out, backend=kernel_backend)
        assert report.backend == kernel_backend and report.scratch_bytes > 0
        assert len(report.kernels) > 1 and ", ".join(report.kernels) in str(report)
    assert out.eq(1).all()


def test_zero_tokens_launch_nothing(kernel_backend, device):
    problem = Problem(plain("dense", kernel_backend), device, tokens=0)
    report = turnout.explain(*problem.args, backend=kernel_backend)
    assert (report.kernels, report.scratch_bytes, report.chunks) == ((), 0, 0)


def test_it_says_why_hopper_declined():
    assert "SM90" in explain_on(86, Case("bf16")).declined["hopper"]
    report = explain_on(90, Case("mxfp4", "mxfp4"))
    assert report.backend == "triton" and "prepare" in report.declined["hopper"]
    assert f"not hopper  {report.declined['hopper']}" in str(report)


@pytest.mark.parametrize("case", [case for case in CASES if not case.declines("hopper")], ids=str)
def test_gluon_is_the_default(case):
    report = explain_on(90, case)
    assert (report.backend, report.declined) == ("hopper", {})
    assert explain_on(86, case).backend == "ampere"


@pytest.mark.parametrize("capability", [89, 120])
def test_many_tokens_go_to_the_fp8_tensor_cores_unless_ampere_is_asked_for(capability):
    def explain(tokens, **options):
        problem = Problem(plain("fp8_block", None), CPU, tokens=tokens)
        return explain_for(describe(turnout.moe, *problem.args, **options), GPUS[capability])

    assert explain(500).backend == "triton" and "FP8 tensor cores" in explain(500).declined["ampere"]
    assert explain(20).backend == explain(500, backend="ampere").backend == "ampere"
    assert explain(500, precision="high").backend == "ampere"
    assert explain(20, batch_invariant=True).backend == "triton"


@pytest.mark.parametrize(("capability", "expected"), [(90, "hopper"), (86, "ampere"), (100, "triton")])
def test_lora(capability, expected):
    problem = Problem(Case("shared", shared={"size": 64}), CPU)
    args = *problem.args[:3], adapted(problem.experts, 4)
    report = explain_for(describe(turnout.moe, *args), GPUS[capability])
    assert (report.backend, report.shared_backend, report.scratch_bytes) == (expected, expected, None)
    assert "activate_routes" in report.kernels and "scratch" not in str(report)
    assert turnout.explain(*args).backend == "torch"


def test_autocast_applies_as_it_does_to_the_call():
    problem = Problem(Case("bf16"), CPU)
    with torch.autocast("cpu", torch.bfloat16):
        assert turnout.explain(problem.x.float(), *problem.args[1:]).backend == "torch"


def test_it_lists_the_kernels_of_training_if_a_gradient_is_needed(kernel_backend, device):
    problem = Training(plain("dense", kernel_backend), device, kernel_backend)
    leaves = list(problem.leaves.values())
    report = turnout.explain(*problem.args, backend=kernel_backend)
    with record() as forward:
        out = problem.run()
    with record() as backward, torch.autograd.set_multithreading_enabled(False):
        torch.autograd.grad(out, leaves, out)
    assert report.training_kernels == tuple(launch.name for launch in forward) != ()
    assert report.backward_kernels == tuple(launch.name for launch in backward) != ()
    assert report.kept_bytes == 21 * 2 * 256 * 2 and ", ".join(report.backward_kernels) in str(report)
    with torch.no_grad():
        assert turnout.explain(*problem.args, backend=kernel_backend).backward_kernels == ()


def test_codes_that_ask_for_a_gradient_are_no_obstacle(device):
    problem = Problem(plain("fp8_block", "triton"), device)
    problem.experts.down.scale.requires_grad_()
    assert turnout.explain(*problem.args, backend="triton").backward_kernels == ()
