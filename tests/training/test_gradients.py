"""Gradients and LoRA against the oracle, on every backend."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import turnout
from support.cases import CASES, FP16, FP32, Case, Problem, plain
from support.gradients import KERNEL_CASES, Training, adapted, assert_gradients_close, gradients, parameters, with_lora
from support.hardware import GLUON_BACKENDS
from turnout import Experts, Lora, Router, Routing, Weight, reference, testing
from turnout.convert.prepare import unprepare

BY_NAME = {str(case): case for case in CASES}
GLUON_CASES = [
    ("bf16", 0),
    ("bf16-ungated-1856", 0),
    ("bf16-gpt_oss-2880", 0),
    ("mxfp4-prepared", 0),
    ("bf16-llama4", 4),
    ("fp16-bias-gelu-up_gate", 24),
    ("fp8", 16),
    ("mxfp4-prepared", 16),
    ("mxfp4-gpt_oss-2880-prepared", 8),
]
ROUTERS = [
    Router(3),
    Router(2, renormalize=False, scale=16, num_groups=2, group_score="max"),
    Router(4, score="sigmoid", scale=2.5),
    Router(1, score="sigmoid", renormalize=False),
    Router(3, score="sqrt_softplus", scale=1.5),
]


@pytest.fixture(params=["torch", "triton"])
def portable_backend(request):
    """For what the Hopper backend leaves to the Triton backend's kernels."""
    return request.param


def is_clamped(case):
    activation = case.experts.get("activation")
    return activation == "gpt_oss" or getattr(activation, "limit", None) is not None


def check_kernels(case, rank, backend, device):
    """A GPU gets sums long enough to fill its pipelines. The interpreter takes milliseconds for each step of one."""
    experts, hidden, intermediate = case.sizes
    if device.type == "cuda":
        # Among many tokens, some value would lie within fp32's rounding error of a clamp's limit.
        sizes, tokens = (experts, hidden + 512, intermediate + 512), 9 if is_clamped(case) else 700
    else:
        sizes, tokens = (min(experts, 3), hidden if hidden < 192 else 64 + hidden % 32, 64 + intermediate % 32), 3
    Training(replace(case, sizes=sizes), device, backend, tokens, rank).check_step()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_case_in_pytorch(case):
    Training(case, torch.device("cpu")).check_step()


@pytest.mark.parametrize("case", [case for case in CASES if "batch_invariant" not in case.options], ids=str)
def test_lora_in_pytorch(case):
    Training(case, torch.device("cpu"), rank=5).check_step()


@pytest.mark.parametrize(("name", "rank"), KERNEL_CASES)
def test_triton_kernels(name, rank, device):
    check_kernels(BY_NAME[name], rank, "triton", device)


@pytest.mark.parametrize("backend", GLUON_BACKENDS)
@pytest.mark.parametrize(("name", "rank"), GLUON_CASES)
def test_gluon_kernels(name, rank, backend, device):
    check_kernels(BY_NAME[name], rank, backend, device)


def test_the_forward_pass_has_the_bits_of_inference(backend, device):
    problem = Training(plain("dense", backend), device, backend)
    with torch.no_grad():
        expected = problem.run()
    assert problem.leaves and (out := problem.run()).requires_grad and torch.equal(out, expected)


@pytest.mark.parametrize(("format", "way"), [("dense", "tokens"), ("fp8_block", "routes"), ("mxfp4", "ends")])
def test_grouped_mm(format, way, portable_backend, device):
    weight = with_lora(testing.random_weight(3, 160, 96, format=format, bias=True, device=device), 8)
    ids = torch.tensor([[0, 2], [2, -1], [3, 7], [2, 2], [0, 0]], device=device)
    x = testing.random_rows(5 if way == "tokens" else 10, 96, device=device).requires_grad_()
    factors = testing.random_rows(10, 1, dtype=FP32, device=device, seed=1)[:, 0].requires_grad_()
    given = {"ends": torch.tensor([3, 3, 8], dtype=torch.int32, device=device)} if way == "ends" else {"routes": ids}
    leaves = {"x": x, "weights": factors} | parameters(weight, "weight")

    expected = reference.grouped_mm(x, weight, route_weights=factors, **given)
    if way == "routes":
        given["routes"] = turnout.plan(ids, 3, backend=portable_backend)
    actual = turnout.grouped_mm(x, weight, route_weights=factors, precision="high", backend=portable_backend, **given)
    testing.assert_rows_close(actual.detach(), expected.detach())
    assert_gradients_close(gradients(actual, leaves), gradients(expected, leaves))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("router", ROUTERS, ids=lambda router: f"{router.score}-{router.top_k}")
def test_route(router, given, portable_backend, device):
    logits = (3 * testing.random_rows(38, 5, dtype=FP32, device=device)).T.requires_grad_()
    scale, bias = (
        row.requires_grad_() for row in testing.random_rows(2, 38, dtype=FP32, device=device, seed=1).clone()
    )
    options = {"expert_scale": scale, "choice_bias": 0.1 * bias}
    if given:
        options["expert_ids"] = torch.tensor([[7, 37, 7, 99]] * 5, device=device).roll(2, 1)[:, -router.top_k :]
    leaves = {"logits": logits, "expert_scale": scale}
    weights = turnout.route(logits, router, backend=portable_backend, **options).weights
    assert torch.autograd.grad(weights.sum(), bias, retain_graph=True, allow_unused=True) == (None,)
    expected = gradients(reference.route(logits, router, **options).weights, leaves)
    for name, actual in gradients(weights, leaves).items():
        testing.assert_rows_close(actual, expected[name], limit=1e-3)


@pytest.mark.parametrize("weight_on", ["output", "input"])
def test_empty_experts_absent_routes_and_nan_padding(weight_on, portable_backend, device):
    case = Case("gaps", sizes=(3, 64, 32), experts={"bias": True, "weight_on": weight_on})
    problem = Training(case, device, portable_backend, tokens=8, rank=16)
    ids = torch.tensor([[0, -1], [3, 2], [0, 9], [-1, -1], [2, 0], [5, -1], [-1, -1], [-1, 4]], device=device)
    here = (ids >= 0) & (ids < 3)
    weights, x = problem.logits[:, :2].clone().requires_grad_(), problem.x.requires_grad_()
    leaves = {"x": x, "weights": weights} | problem.parameters
    expected = gradients(reference.apply_experts(x, Routing(ids, weights), problem.experts), leaves)

    with torch.no_grad():
        x[~here.any(1)] = weights[~here] = torch.nan
    for _ in range(2):
        actual = gradients(problem.apply(Routing(ids, weights)), leaves)
        assert_gradients_close(actual, expected)
        assert not actual["weights"][~here].any()
        assert not any(actual[name][1].any() for name in problem.parameters)


@pytest.mark.parametrize("tokens", [0, 4])
def test_a_rank_with_no_work_gets_zeros(tokens, portable_backend, device):
    problem = Training(Case("idle", sizes=(3, 64, 32), placement="range"), device, portable_backend, tokens, rank=16)
    problem.logits[:, 7:10] = -50
    for name, gradient in problem.step().items():
        assert gradient.shape == problem.leaves[name].shape and not gradient.any(), name


def test_the_ranks_gradients_add_up(device):
    whole = Training(Case("whole", sizes=(4, 64, 32)), device, "torch")
    leaves = {name: whole.leaves[name] for name in ("x", "logits")}
    gate_up, down = whole.experts.gate_up.data, whole.experts.down.data
    shares = [
        Experts(gate_up[first : first + 2], down[first : first + 2], placement=turnout.Placement(total=4, offset=first))
        for first in (0, 2)
    ]
    total = sum(turnout.moe(*whole.args[:3], share, backend="torch") for share in shares)
    assert_gradients_close(gradients(total, leaves), gradients(whole.run(), leaves))


def test_the_same_bits_every_time(unpoisoned, kernel_backend, device):
    on_gpu = device.type == "cuda"
    case, tokens = (Case("bf16"), 3000) if on_gpu else (Case("small", sizes=(3, 64, 32)), 2)
    problem = Training(case, device, kernel_backend, tokens, rank=16)
    first = problem.step()
    for _ in range(20 if on_gpu else 1):
        assert all(torch.equal(gradient, first[name]) for name, gradient in problem.step().items())


@pytest.mark.gpu
def test_a_step_in_a_cuda_graph_on_a_side_stream(unpoisoned, device):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        problem = Training(Case("bf16"), device, tokens=700, rank=16)
        problem.step(upstream := problem.x.flip(0))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            captured = problem.step(upstream)
        with torch.no_grad():
            problem.x.neg_()
            problem.logits.neg_()
        graph.replay()
        assert all(torch.equal(captured[name], gradient) for name, gradient in problem.step(upstream).items())


def saved_bytes(problem, **options):
    """Of what autograd holds on to, besides the call's own tensors."""
    saved = []
    given = {tensor.data_ptr() for tensor in problem.leaves.values()}
    given |= {each.data_ptr() for w in (problem.experts.gate_up, problem.experts.down) for each in (w.data, w.scale)}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out = problem.run(**options)
    return out, sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in given)


@pytest.mark.parametrize(("intermediate", "itemsize"), [(128, 4), (256, 2)])
def test_only_preactivations_and_narrow_rows_are_kept(intermediate, itemsize):
    problem = Training(Case("mxfp4", "mxfp4", sizes=(6, 256, intermediate)), torch.device("cpu"), rank=4)
    assert saved_bytes(problem)[1] == 21 * 2 * (2 * intermediate * itemsize + (16 + 16) * 2)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(("activation", "hidden", "intermediate"), [("silu", 16, 128), ("relu2", 256, 256)])
def test_no_row_in_thousands_is_off_when_training_runs_step_by_step(activation, hidden, intermediate, rank):
    tokens, experts = 40_000, testing.random_experts(2, hidden, intermediate, activation=activation)
    experts = adapted(experts, rank) if rank else experts
    x, ids = testing.random_rows(tokens, hidden).requires_grad_(), torch.arange(tokens)[:, None] % 2
    routing = Routing(ids, torch.full((tokens, 1), 0.7))
    testing.assert_rows_close(turnout.apply_experts(x, routing, experts), reference.apply_experts(x, routing, experts))


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"max_scratch_bytes": 2**22}])
def test_the_fused_forward_pass_keeps_nothing(options):
    problem = Training(Case("mxfp4", "mxfp4"), torch.device("cpu"))
    out, kept = saved_bytes(problem, **options)
    with torch.no_grad():
        assert kept == 0 and torch.equal(out, problem.run(**options))
    problem.check_step(lambda: out)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic, device):
    torch.compiler.reset()
    problem = Training(BY_NAME["bf16-qwen2-map"] if device.type == "cpu" else Case("bf16"), device, rank=16)
    compiler = "inductor" if device.type == "cuda" else "aot_eager"

    @torch.compile(backend=compiler, fullgraph=True, dynamic=dynamic)
    def layer(x, logits, tensors):
        with torch.autocast(device.type, torch.bfloat16):
            return turnout.moe(x.float(), logits, problem.router, problem.experts, **tensors)

    for tokens, stance in ((21, "default"), (45, "fail_on_recompile"))[: 1 + dynamic]:
        problem.draw(tokens)
        leaves, expected = problem.leaves, problem.step(out_dtype=None)
        with torch.compiler.set_stance(stance):
            actual = gradients(layer(problem.x, problem.logits, problem.tensors), leaves)
        assert all(torch.equal(actual[name], expected[name]) for name in leaves)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    problem = Training(Case("bf16"), device)
    expected = problem.step()
    out = checkpoint(lambda *_: problem.run(), problem.x, use_reentrant=reentrant)
    out.backward(testing.random_rows(*out.shape, device=device, seed=99))
    assert all(torch.equal(leaf.grad, expected[name]) for name, leaf in problem.leaves.items())


@pytest.mark.parametrize("format", ["dense", "mxfp4"])
def test_autocast_of_fp32_tensors(format, device):
    problem = Training(Case(format, format, FP32, shared={"size": 64}), device, "torch")
    with torch.autocast(device.type, torch.bfloat16):
        out = problem.run()
        problem.check_step()
    assert out.dtype == torch.bfloat16


def test_out_status_and_a_tensor_given_twice(device):
    weight = testing.random_weight(3, 32, 32, dtype=FP16, device=device).data.requires_grad_()
    x, experts = testing.random_rows(4, 32, dtype=FP16, device=device), Experts((weight, weight), weight)
    routing = turnout.route(testing.random_rows(4, 3, device=device), Router(2))
    out, status = torch.empty_like(x), torch.zeros(1, dtype=torch.int32, device=device)
    turnout.apply_experts(x, routing, experts, out=out, status=status, backend="torch")
    expected = reference.apply_experts(x, routing, experts)
    assert_gradients_close(gradients(out, {"weight": weight}), gradients(expected, {"weight": weight}))


def test_strict_mode(portable_backend, device):
    problem = Training(Case("strict", sizes=(3, 64, 32)), device, portable_backend, tokens=2, rank=16)
    status = torch.zeros(1, dtype=torch.int32, device=device)
    out = problem.apply(Routing(torch.tensor([[0, 1], [2, 3]], device=device), problem.logits[:, :2]), status=status)
    assert status.item() == 1 and out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("which", ["data", "scale"])
def test_quantised_tensors_have_no_gradient(which):
    weight = testing.random_weight(2, 32, 32, format="fp8_block")
    getattr(weight, which).requires_grad_()
    out = turnout.grouped_mm(testing.random_rows(2, 32), weight, torch.tensor([[0], [1]]))
    with pytest.raises(NotImplementedError, match="codes and their scales have none"):
        out.sum().backward()


def test_a_token_with_no_expert_adds_nothing_to_the_gradient_of_expert_scale(portable_backend, device):
    logits, scale = torch.zeros(2, 3, device=device), torch.ones(3, device=device, requires_grad=True)
    options = {"expert_scale": scale, "expert_ids": torch.tensor([[-1, 3], [0, 2]], device=device)}
    for route in (reference.route, partial(turnout.route, backend=portable_backend)):
        (gradient,) = torch.autograd.grad(route(logits, Router(2), **options).weights.sum(), scale)
        assert gradient.tolist() == [0.5, 0, 0.5]


def test_a_tangent_is_refused_rather_than_dropped(portable_backend, device):
    problem = Problem(Case("small", sizes=(3, 64, 32)), device, portable_backend, tokens=2)
    with forward_ad.dual_level():
        problem.check(problem.run())
        problem.x = forward_ad.make_dual(problem.x, problem.x)
        with pytest.raises(NotImplementedError, match="an argument has a tangent"):
            problem.run()


def test_lora_on_one_projection_with_no_other_gradient():
    problem = Training(Case("mxfp4", "mxfp4", experts={"layout": "pair"}), torch.device("cpu"))
    gate, up = problem.experts.gate_up
    experts = replace(problem.experts, gate_up=(gate, with_lora(up, 4)))
    leaves = parameters(experts.gate_up[1], "up")
    actual, expected = (module.moe(*problem.args[:3], experts) for module in (turnout, reference))
    assert_gradients_close(gradients(actual, leaves), gradients(expected, leaves))


def test_lora_follows_prepare_and_quantize():
    case = Case("gpt_oss", "mxfp4", sizes=(3, 64, 64), experts={"layout": "interleaved", "bias": True}, prepared=True)
    problem = Training(case, torch.device("cpu"), rank=4)
    problem.check_step()
    assert torch.equal(unprepare(problem.experts).gate_up.lora.b, problem.original.gate_up.lora.b)
    assert turnout.quantize(problem.original.down, "fp8_block").lora is problem.original.down.lora
    with torch.no_grad():
        problem.check(problem.run())


def test_bad_lora():
    data, a, b = torch.zeros(3, 8, 16), torch.zeros(3, 2, 16), torch.zeros(3, 8, 2)
    for message, build in (
        (r"b: expected shape \[3, out, 2\], got \[3, 2, 8\]", lambda: Lora(a, b.mT)),
        ("a: expected a rank of at least 1", lambda: Lora(a[:, :0], b[..., :0])),
        ("scale: expected a finite number", lambda: Lora(a, b, float("nan"))),
        (r"lora.a: expected shape \[3, rank, 16\]", lambda: Weight(data, lora=Lora(a[..., :4], b))),
        (r"lora.b: expected shape \[3, 8, 2\]", lambda: Weight(data, lora=Lora(a, b[:, :4]))),
        ("lora: expected a Lora", lambda: Weight(data, lora=(a, b))),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            build()


def test_what_is_not_built_for_lora_raises():
    problem = Training(Case("bf16"), torch.device("cpu"), rank=4)
    for call in (
        lambda: problem.run(batch_invariant=True),
        lambda: problem.run(max_scratch_bytes=2**30),
    ):
        with pytest.raises(NotImplementedError, match="LoRA"):
            call()
