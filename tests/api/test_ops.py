"""torch.compile, export and autograd."""

import pytest
import torch

import turnout
from support.cases import CASES, Case, Problem, plain
from turnout import Activation, Experts, Placement, Router, Weight

BY_NAME = {str(case): case for case in CASES}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def compiler(device):
    """Inductor on a CPU needs a C++ compiler and many seconds, and sees the same graph."""
    return "inductor" if device.type == "cuda" else "aot_eager"


@pytest.mark.parametrize("name", ["bf16-qwen2-map", "fp8-flashinfer", "mxfp4-deepseek_v4"])
def test_one_graph_serves_every_token_count(name, compiler, device):
    problem = Problem(BY_NAME[name], device)

    @torch.compile(backend=compiler, fullgraph=True, dynamic=True)
    def layer(x, logits, tensors):
        return turnout.moe(x, logits, problem.router, problem.experts, **tensors, **problem.case.options)

    for tokens, stance in ((21, "default"), (9, "fail_on_recompile"), (45, "fail_on_recompile")):
        problem.draw(tokens)
        with torch.compiler.set_stance(stance):
            assert torch.equal(layer(problem.x, problem.logits, problem.tensors), problem.run())


def test_prepared_experts(compiler, device):
    problem = Problem(BY_NAME["mxfp4-gpt_oss-2880-prepared"], device, tokens=2)
    backend = None if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0) else "torch"
    compiled = torch.compile(turnout.moe, backend=compiler, fullgraph=True)
    assert torch.equal(compiled(*problem.args, backend=backend), problem.run(backend=backend))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("format", ["dense", "fp8_block", "mxfp4"])
def test_records_built_inside(format, dynamic, compiler, device):
    problem = Problem(Case(format, format, placement="range"), device)
    gate_up, down = problem.experts.gate_up, problem.experts.down

    def layer(x, logits, w13, s13, w2, s2):
        weights = Weight(w13, format, scale=s13), Weight(w2, format, scale=s2)
        experts = Experts(*weights, activation=Activation("silu"), placement=Placement(total=16, offset=7))
        return turnout.apply_experts(x, turnout.route(logits, Router(2, scale=2.5)), experts)

    args = problem.x, problem.logits, gate_up.data, gate_up.scale, down.data, down.scale
    assert torch.equal(torch.compile(layer, backend=compiler, fullgraph=True, dynamic=dynamic)(*args), layer(*args))


def test_out_and_status_are_written(compiler, backend, device):
    problem = Problem(plain("dense", backend), device, backend, tokens=3)
    routing = turnout.route(problem.logits, problem.router)
    routing.expert_ids[1, 0] = 6
    out, status = torch.empty_like(problem.x), torch.zeros(1, dtype=torch.int32, device=device)
    compiled = torch.compile(turnout.apply_experts, backend=compiler, fullgraph=True)
    compiled(problem.x, routing, problem.experts, out=out, status=status, backend=backend)
    assert status.item() == 1 and out[1].isnan().all()
    assert torch.equal(out[::2], problem.apply(routing, status=status)[::2])


@pytest.mark.parametrize("dynamic", [False, True])
def test_plan_and_grouped_mm(dynamic, compiler, backend, device):
    problem = Problem(plain("dense", backend), device, backend, tokens=9)
    gate_up, down = problem.experts.gate_up, problem.experts.down.data

    def unfused(x, logits):
        routing = turnout.route(logits, problem.router, backend=backend)
        plan = turnout.plan(routing.expert_ids, 6, backend=backend)
        hidden = turnout.grouped_mm(x, gate_up, plan, backend=backend)[:, :128]
        return turnout.grouped_mm(hidden, down, plan, route_weights=routing.weights, backend=backend)

    compiled = torch.compile(unfused, backend=compiler, fullgraph=True, dynamic=dynamic)
    assert torch.equal(compiled(problem.x, problem.logits), unfused(problem.x, problem.logits))


def test_export_and_meta_tensors():
    problem = Problem(Case("bf16"), torch.device("cpu"))

    class Block(torch.nn.Module):
        def forward(self, x, logits, w13, w2):
            return turnout.moe(x, logits, problem.router, Experts(w13, w2))

    args = problem.x, problem.logits, problem.experts.gate_up.data, problem.experts.down.data
    assert torch.equal(torch.export.export(Block(), args).module()(*args), problem.run())
    assert Block()(*(tensor.to("meta") for tensor in args)).shape == (21, 256)


def test_autograd_notices_a_write_to_out(kernel_backend, device):
    problem = Problem(plain("dense", kernel_backend), device, kernel_backend, tokens=1)
    out = torch.ones_like(problem.x)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    problem.run(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
