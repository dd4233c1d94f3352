"""Each error names the argument, what was expected and what came, and arrives before anything is written."""

import pytest
import torch

import turnout
from support.cases import FP16, FP32, Case, Problem
from turnout import Placement, Router, Routing, testing
from turnout.backends import Layer
from turnout.device import Gpu
from turnout.dispatch import selection

CPU, FP8, BF16, INT32 = torch.device("cpu"), torch.float8_e4m3fn, torch.bfloat16, torch.int32


def zeros(*shape, dtype=FP32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def assert_refused(operation, arguments, message):
    out = arguments.get("out")
    before = None if out is None else out.clone()
    with pytest.raises((TypeError, ValueError)) as raised:
        operation(**arguments)
    assert message in str(raised.value)
    assert out is None or torch.equal(out, before)


@pytest.fixture
def layer():
    problem = Problem(Case("bf16"), CPU, tokens=4)
    return dict(zip(("x", "logits", "router", "experts"), problem.args, strict=True), out=zeros(4, 256, dtype=BF16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": [1.0]}, "x: expected a tensor, got list"),
        ({"x": zeros(4, 255, dtype=BF16)}, "x: expected shape [T, 256], got [4, 255]"),
        ({"x": zeros(1, 4, 256, dtype=BF16)}, "x: expected shape [T, 256], got [1, 4, 256]"),
        ({"x": zeros(4, 256, dtype=FP16)}, "x: expected dtype torch.bfloat16, as the weights have, got torch.float16"),
        ({"x": zeros(4, 256, dtype=INT32)}, "got torch.int32"),
        ({"x": zeros(4, 256, dtype=BF16, device="meta")}, "x: expected device cpu, got meta"),
        ({"x": zeros(4, 256, dtype=FP8)}, "x_scale: expected a tensor, got NoneType"),
        ({"x": zeros(4, 256, dtype=FP8), "x_scale": zeros(2, 4)}, "x_scale: expected shape [4, 2], got [2, 4]"),
        ({"x_scale": zeros(4, 2)}, "x_scale: expected None, as x is torch.bfloat16 and not FP8, got a tensor"),
        ({"logits": zeros(3, 6)}, "logits: expected shape [4, 6], got [3, 6]"),
        ({"logits": zeros(4, 8)}, "logits: expected shape [4, 6], got [4, 8]"),
        ({"logits": zeros(4, 6, device="meta")}, "logits: expected device cpu, got meta"),
        ({"router": 2}, "router: expected a Router, got int"),
        ({"router": Router(7)}, "router.top_k: expected at most the 6 experts on offer, got 7"),
        ({"router": Router(3, num_groups=3)}, "router.top_k: expected at most the 2 experts on offer, got 3"),
        ({"router": Router(1, num_groups=4)}, "router.num_groups: expected a divisor of the 6 experts, got 4"),
        (
            {"router": Router(1, num_groups=6)},
            "router.group_score: expected 'max' for groups of one expert, got 'top2'",
        ),
        ({"experts": zeros(6, 256, 256)}, "Experts, got Tensor"),
        ({"choice_bias": zeros(5)}, "choice_bias: expected shape [6], got [5]"),
        ({"expert_scale": zeros(6, dtype=INT32)}, "expert_scale: expected dtype torch.bfloat16 or"),
        ({"expert_ids": zeros(4, 3, dtype=INT32)}, "expert_ids: expected shape [4, 2], got [4, 3]"),
        ({"shared_scale": zeros(4)}, "shared_scale: expected None, as there is no shared expert, got a tensor"),
        ({"out": zeros(5, 256, dtype=BF16)}, "out: expected shape [4, 256], got [5, 256]"),
        ({"out": zeros(1, 256, dtype=BF16).expand(4, -1)}, "out: expected elements that do not share memory"),
        ({"out_dtype": FP32}, "out: expected dtype torch.float32, got torch.bfloat16"),
        (
            {"out_dtype": FP8},
            "out_dtype: expected one of torch.bfloat16, torch.float16, torch.float32, got torch.float8",
        ),
        ({"precision": "exact"}, "precision: expected one of 'fast', 'high', 'fp8', got 'exact'"),
        ({"batch_invariant": 1}, "batch_invariant: expected a bool, got int"),
        ({"status": zeros(2, dtype=INT32)}, "status: expected shape [1], got [2]"),
        ({"status": zeros(1)}, "status: expected dtype torch.int32, got torch.float32"),
        ({"max_scratch_bytes": 1e9}, "max_scratch_bytes: expected an int, got 1000000000.0"),
        ({"max_scratch_bytes": 10}, "which 4 tokens need, got 10"),
        ({"backend": "cuda"}, "backend: expected one of None, 'hopper', 'ampere', 'triton', 'torch', got 'cuda'"),
        ({"backend": "hopper"}, "got 'hopper', which cannot (hopper: it needs an SM90 GPU"),
        ({"backend": "ampere"}, "got 'ampere', which cannot (ampere: it needs an SM80, SM86, SM89 or SM120 GPU"),
    ],
)
def test_moe(layer, changes, message):
    assert_refused(turnout.moe, layer | changes, message)
    assert_refused(turnout.explain, layer | changes, message)


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        ((zeros(4, 2, dtype=INT32), zeros(4, 2)), "routing: expected a Routing, got tuple"),
        (Routing(zeros(4, 2), zeros(4, 2)), "routing.expert_ids: expected dtype torch.int32 or"),
        (Routing(zeros(3, 2, dtype=INT32), zeros(3, 2)), "routing.expert_ids: expected shape [4, K], got [3, 2]"),
        (
            Routing(zeros(4, 0, dtype=INT32), zeros(4, 0)),
            "routing.expert_ids: expected 1 to 1024 experts per token, got 0",
        ),
        (Routing(zeros(4, 2, dtype=INT32), zeros(4, 3)), "routing.weights: expected shape [4, 2], got [4, 3]"),
    ],
)
def test_apply_experts(layer, routing, message):
    del layer["logits"], layer["router"]
    assert_refused(turnout.apply_experts, layer | {"routing": routing}, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": zeros(8, 32)}, "weight: expected shape [E, out, in], got [8, 32]"),
        ({"x": zeros(5, 32)}, "x: expected a row per token (4) or per route (8), got 5 rows"),
        ({"routes": None}, "routes and ends: expected exactly one of them, got neither"),
        ({"ends": zeros(3, dtype=INT32)}, "routes and ends: expected exactly one of them, got both"),
        ({"routes": None, "ends": zeros(4, dtype=INT32)}, "ends: expected shape [3], got [4]"),
        ({"routes": zeros(8, dtype=INT32)}, "routes: expected shape [T, K], got [8]"),
        ({"routes": turnout.plan(zeros(4, 2, dtype=INT32), 5)}, "a plan for the weight's 3 experts, got one for 5"),
        ({"route_weights": zeros(4)}, "route_weights: expected shape [8], got [4]"),
        ({"route_weights": zeros(2, 4)}, "route_weights: expected shape [4, 2], got [2, 4]"),
        ({"out": zeros(4, 16)}, "out: expected shape [8, 16], got [4, 16]"),
        ({"out": zeros(16, 8).T}, "out: expected a contiguous tensor, got strides (1, 8)"),
    ],
)
def test_grouped_mm(changes, message):
    arguments = {"x": zeros(4, 32), "weight": zeros(3, 16, 32), "routes": zeros(4, 2, dtype=INT32)}
    assert_refused(turnout.grouped_mm, arguments | changes, message)


def test_route_and_plan():
    ids = zeros(4, 2, dtype=INT32)
    assert_refused(turnout.route, {"logits": zeros(4, 1025), "router": Router(2)}, "1 to 1024 experts, got 1025")
    assert_refused(turnout.plan, {"expert_ids": ids, "num_experts": 0}, "num_experts: expected 1 to 1024, got 0")
    crowded = {"expert_ids": ids, "num_experts": 4, "placement": Placement(total=6, offset=3)}
    assert_refused(turnout.plan, crowded, "placement: expected room for the 4 experts held here, got offset 3 of 6")
    too_many = {"expert_ids": ids[:1].expand(2**30, 2), "num_experts": 4}
    assert_refused(turnout.plan, too_many, "expert_ids: expected at most 1073741824 routes, got 2147483648")


def test_out_may_not_overlap_an_input(layer):
    rows, columns = zeros(8, 256, dtype=BF16), zeros(4, 512, dtype=BF16)
    for x, out in [
        (layer["x"], layer["x"]),
        (rows[:4], rows[3:7]),
        (rows[3:7], rows[:4]),
        (columns[:, :256], columns[:, 255:511]),
        (layer["x"], layer["experts"].gate_up.data[5, -4:]),
    ]:
        assert_refused(turnout.moe, layer | {"x": x, "out": out}, "out: expected memory of its own, got an overlap")
    for x, out in [(rows[:4], rows[4:]), (rows[0::2], rows[1::2]), (columns[:, 256:], columns[:, :256])]:
        assert turnout.moe(**layer | {"x": x, "out": out}) is out


def test_triton_on_a_cpu_needs_the_interpreter(layer, monkeypatch):
    monkeypatch.setattr(selection, "_interpreted", lambda: False)
    assert_refused(turnout.moe, layer | {"backend": "triton"}, "a CUDA GPU, or TRITON_INTERPRET=1")


def work_on(gpu, dtype=BF16):
    experts, x = testing.random_experts(2, 128, 128, dtype=dtype), zeros(1, 128, dtype=dtype)
    return Layer(x, None, Routing(zeros(1, 1, dtype=INT32), zeros(1, 1)), experts, x.clone(), gpu)


def test_a_gpu_never_falls_back_to_pytorch():
    with pytest.raises(ValueError, match=r"needs SM80 or later, and T4 is SM75\). backend='torch' can"):
        selection.choose(work_on(Gpu("T4", 75, 40, 65536)), None)
