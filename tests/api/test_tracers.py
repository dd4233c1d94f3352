"""Whatever watches PyTorch's operations gets the op or a refusal, and what PyTorch does lazily is done."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import turnout
from support.cases import Case, Problem, plain
from support.gradients import Training, assert_gradients_close
from turnout import Router, testing
from turnout.compat import triton_kernels, vllm


def operations(problem):
    """Functions of x and the logits, one for each way into a kernel."""
    options, gate_up = {"backend": problem.backend}, problem.experts.gate_up
    weight = testing.random_weight(1, 32, 256, format="mxfp4", device=problem.device)

    def ids(logits):
        return logits.topk(2).indices

    def decoded(x):
        return turnout.dequantize(
            turnout.Weight(x.view(torch.uint8)[:2].repeat(8, 1).view(1, 32, -1)[..., :128], "mxfp4", scale=weight.scale)
        )

    return {
        "moe": lambda x, logits: turnout.moe(x, logits, problem.router, problem.experts, **options),
        "route": lambda x, logits: turnout.route(logits, problem.router, **options).weights,
        "plan": lambda x, logits: turnout.plan(ids(logits), 6, **options).rows,
        "grouped_mm": lambda x, logits: turnout.grouped_mm(x, gate_up, ids(logits), **options),
        "dequantize": lambda x, logits: decoded(x),
        "routing": lambda x, logits: triton_kernels.routing(logits, 2)[1].src_indx,
        "align": lambda x, logits: vllm.moe_align_block_size(ids(logits), 4, 6)[0],
    }


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("name", ["moe", "route", "plan", "grouped_mm", "dequantize", "routing", "align"])
def test_a_graph_from_make_fx_computes_other_inputs(name, pre_dispatch, kernel_backend, device):
    problem = Problem(plain("dense", kernel_backend), device, kernel_backend, tokens=2)
    operation = operations(problem)[name]
    graph = make_fx(operation, pre_dispatch=pre_dispatch)(problem.x, problem.logits)
    assert torch.equal(graph(-problem.x, -problem.logits), operation(-problem.x, -problem.logits))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["moe", "route", "plan", "grouped_mm", "routing", "align"])
def test_jit_trace_is_refused(name, device):
    problem = Problem(Case("bf16"), device, tokens=2)
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(operations(problem)[name], (problem.x, problem.logits))


def lazily(tensor):
    """The same values, as the negation of their negatives that is still to be done."""
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("which", ["x", "logits", "weights", "out"])
def test_lazy_negation(which, backend, device):
    problem = Problem(plain("dense", backend), device, backend, tokens=2)
    out = lazily(problem.x) if which == "out" else None
    if which == "weights":
        problem.experts = problem.experts.map(lambda weight: weight.map(lazily))
    elif which != "out":
        setattr(problem, which, lazily(getattr(problem, which)))
    problem.check(problem.run(out=out))


def test_a_lazily_negated_gradient(backend, device):
    problem, upstream = Training(plain("dense", backend), device, backend), testing.random_rows(21, 256, device=device)
    assert_gradients_close(problem.step(lazily(upstream)), problem.step(upstream))


def test_a_tangent_of_the_routing_drop_in_is_not_dropped(device):
    logits = testing.random_rows(3, 8, dtype=torch.float32, device=device)
    with torch.no_grad(), forward_ad.dual_level():
        weights = triton_kernels.routing(forward_ad.make_dual(logits, logits), 2)[0].gate_scal
        assert forward_ad.unpack_dual(weights).tangent.any()


@pytest.mark.parametrize("compiled", [False, True])
def test_no_call_leaves_a_tensor_in_a_cycle(compiled, device):
    problem = Problem(Case("bf16"), device)

    def layer(x):
        return turnout.moe(x, problem.logits, Router(2), problem.experts, choice_bias=problem.logits[0]) * 1

    run = torch.compile(layer, backend="aot_eager") if compiled else layer

    def steps():
        x = problem.x.clone()
        run(x)
        turnout.explain(x, *problem.args[1:])
        turnout.warmup(turnout.moe, x, *problem.args[1:], max_tokens=2, progress=False)
        run(x.requires_grad_()).sum().backward()
        return weakref.ref(x)

    steps()
    gc.collect()
    gc.disable()
    try:
        assert steps()() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_reduce_overhead_takes_one_shape_after_another(device):
    problem = Problem(Case("bf16"), device)
    torch.compiler.reset()
    graphed = torch.compile(lambda x, logits: turnout.moe(x, logits, *problem.args[2:]) * 1, mode="reduce-overhead")
    for tokens in (40, 40, 40, 1, 1, 1, 30, 2):
        problem.draw(tokens)
        problem.check(graphed(problem.x, problem.logits))
