"""FlashInfer's two signatures, against the benchmark's own definition of the layer."""

import enum
import inspect
from functools import partial

import numpy as np
import pytest
import torch

from support.flashinfer_bench_problem import answer, deepseek_routing, make_tensors, make_weights, share_passing
from turnout.compat import flashinfer
from turnout.compat.flashinfer import layer

OFFSET, FACTOR, TOKENS, HIDDEN = 64, 2.5, 24, 256
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CODES = ("hidden_states", "gemm1_weights", "gemm2_weights")
SIZES = {"num_experts": 256, "intermediate_size": 128, "local_expert_offset": OFFSET, "local_num_experts": 32}
DEEPSEEK = SIZES | {"top_k": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": FACTOR}


@pytest.fixture(autouse=True)
def cpu_cases_stay_on_the_cpu(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def problem(device="cpu", tokens=TOKENS):
    torch.manual_seed(0)
    tensors = make_tensors(tokens, make_weights(HIDDEN, 128))
    tensors["routing_bias"] *= 0.1
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def run(tensors, offset=OFFSET, factor=FACTOR, output=None, precision="high"):
    return flashinfer.run(*tensors.values(), offset, factor, output, precision=precision)


def trtllm(tensors, **options):
    return flashinfer.trtllm_fp8_block_scale_moe(**tensors, **DEEPSEEK | {"routing_method_type": 2} | options)


def assert_rows(got, expected, limit=0.01):
    """Rows that should be zero must be exactly that."""
    assert (got.dtype, got.device) == (torch.bfloat16, expected.device) and expected.any()
    assert ((got.float() - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_meets_the_benchmarks_tolerances(device):
    tensors = problem(device)
    expected = answer(tensors, OFFSET, FACTOR)
    assert not expected.any(1).all()
    fast, high = flashinfer.run(*tensors.values(), OFFSET, FACTOR), run(tensors)
    assert_rows(fast, expected, 0.08)
    assert_rows(high, expected)
    assert share_passing(fast, expected, atol=1, rtol=0.3) >= 0.9
    assert share_passing(high, expected, atol=0.01, rtol=0.01) >= 0.95


def spread_out(tensor):
    return torch.stack((tensor, tensor), -1)[..., 0]


@pytest.mark.parametrize("device", DEVICES)
def test_views_of_bytes_and_strided_tensors(device):
    tensors = problem(device)
    expected = answer(tensors, OFFSET, FACTOR)
    for dtype in (torch.uint8, torch.int8):
        assert_rows(run(tensors | {name: tensors[name].view(dtype) for name in CODES}), expected)
    output = spread_out(torch.full_like(expected, torch.nan, dtype=torch.bfloat16))
    assert run({name: spread_out(tensor) for name, tensor in tensors.items()}, output=output) is output
    assert_rows(output, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_other_float_types(dtype):
    tensors = {name: tensor if name in CODES else tensor.to(dtype) for name, tensor in problem().items()}
    assert_rows(run(tensors), answer(tensors, OFFSET, FACTOR))


@pytest.mark.parametrize("device", DEVICES)
def test_scalars_as_tensors(device):
    tensors = problem(device)
    expected = answer(tensors, OFFSET, FACTOR)
    assert_rows(run(tensors, torch.tensor(OFFSET, device=device), torch.tensor(FACTOR, device=device)), expected)
    assert_rows(run(tensors, np.int32(OFFSET), np.float32(FACTOR)), expected)


def test_scalars_that_the_host_cannot_read(monkeypatch):
    monkeypatch.setattr(layer, "_scalar", lambda name, value, kind: torch.tensor(value))
    tensors = problem()
    assert_rows(run(tensors), answer(tensors, OFFSET, FACTOR))


@pytest.mark.gpu
def test_cpu_inputs_come_back_on_the_cpu():
    tensors = problem()
    assert_rows(run(tensors), answer(tensors, OFFSET, FACTOR))
    mixed = {name: tensor.cuda() if name.startswith("gemm") else tensor for name, tensor in tensors.items()}
    output = torch.full((TOKENS, HIDDEN), torch.nan, dtype=torch.bfloat16)
    assert run(mixed, output=output) is output
    assert_rows(output, answer(tensors, OFFSET, FACTOR))


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_are_read_where_they_lie_and_afresh(device, monkeypatch):
    tensors, calls, moe = problem(device), [], layer.moe
    monkeypatch.setattr(layer, "moe", lambda *args, **options: calls.append((args, options)) or moe(*args, **options))
    run(tensors)
    (x, _, _, experts), options = calls[0]
    passed = (x, options["x_scale"], experts.gate_up.data, experts.gate_up.scale, experts.down.data, experts.down.scale)
    assert [tensor.data_ptr() for tensor in passed] == [tensor.data_ptr() for tensor in list(tensors.values())[2:]]
    tensors["gemm2_weights_scale"].normal_()
    assert_rows(run(tensors), answer(tensors, OFFSET, FACTOR))


def test_no_tokens():
    assert run(problem(tokens=0)).shape == (0, HIDDEN)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("hidden_states", torch.Tensor.bfloat16),
        ("gemm1_weights", lambda t: t.to(torch.float8_e5m2)),
        ("gemm2_weights", torch.Tensor.float),
        ("hidden_states_scale", lambda t: t.T),
        ("gemm1_weights", lambda t: t[:, :128]),
        ("gemm1_weights_scale", lambda t: t[1:]),
        ("gemm2_weights_scale", torch.Tensor.int),
        ("routing_logits", lambda t: t[1:]),
        ("routing_bias", lambda t: t[1:]),
    ],
)
def test_a_bad_tensor_is_named(name, spoil):
    tensors = problem()
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
        run(tensors | {name: spoil(tensors[name])})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("local_expert_offset", 225),
        ("local_expert_offset", 1.5),
        ("local_expert_offset", torch.tensor([0, 32])),
        ("routed_scaling_factor", float("nan")),
        ("output", torch.empty(TOKENS, HIDDEN)),
        ("precision", "exact"),
        ("num_experts", 128),
        ("intermediate_size", 256),
        ("local_num_experts", 8),
        ("topk_group", 9),
        ("routing_method_type", 5),
        ("use_shuffled_weight", True),
        ("weight_layout", 2),
        ("do_finalize", False),
        ("enable_pdl", False),
        ("fp8_quantization_type", 2),
        ("activation_type", 6),
        ("norm_topk_prob", False),
        ("num_fused_shared_experts", 1),
        ("valid_hidden_size", 200),
        ("valid_intermediate_size", 96),
        ("routing_replay_out", torch.zeros(TOKENS - 1, 8, dtype=torch.int16)),
        ("routing_replay_out", torch.zeros(TOKENS, 7, dtype=torch.int16)),
        ("routing_replay_out", torch.zeros(TOKENS, 8, dtype=torch.int8)),
        ("gemm1_bias", torch.zeros(32, 128)),
        ("gemm2_bias", torch.zeros(32, HIDDEN, dtype=torch.int32)),
        ("gemm1_alpha", -1.702),
        ("gemm1_alpha", "1.702"),
        ("gemm1_beta", torch.tensor([0.0] * 31 + [torch.nan])),
        ("gemm1_clamp_limit", torch.arange(32.0)),
        ("gemm1_clamp_limit", torch.arange(1.0, 257.0)),
        ("gemm1_clamp_limit", torch.ones(32, device="meta")),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name}.*: expected"):
        trtllm(problem(), **{name: value})


def renormalised(top):
    return top.values / top.values.sum(1, keepdim=True), top.indices


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    ("method", "top_k", "route"),
    [
        (0, 6, lambda logits: tuple(logits.softmax(1).topk(6))),
        (1, 6, lambda logits: (logits.topk(6).values.softmax(1), logits.topk(6).indices)),
        (3, 1, lambda logits: tuple(logits.sigmoid().topk(1))),
        (4, 6, lambda logits: renormalised(logits.softmax(1).topk(6))),
    ],
)
def test_other_routing_methods_read_neither_bias_nor_factor(method, top_k, route, given):
    tensors = problem()
    expected = answer(tensors, OFFSET, 1.0, route(tensors["routing_logits"]))
    tensors["routing_bias"] = 10 * tensors["routing_bias"] if given else None
    options = {"top_k": top_k, "n_group": None, "topk_group": 0, "routed_scaling_factor": FACTOR if given else None}
    assert_rows(trtllm(tensors, routing_method_type=method, precision="high", **options), expected)


def test_deepseek_routing_as_vllm_asks_for_it():
    tensors, Choice = problem(), enum.IntEnum("Choice", "ZERO ONE TWO", start=0)
    options = {"routing_method_type": Choice.TWO, "weight_layout": Choice.ZERO, "fp8_quantization_type": Choice.ONE}
    options |= {"use_shuffled_weight": False, "tune_max_num_tokens": 64, "gemm1_alpha": None, "gemm1_beta": None}
    got = trtllm(tensors, top_k=5, n_group=4, topk_group=2, precision="high", **options)
    assert_rows(got, answer(tensors, OFFSET, FACTOR, deepseek_routing(tensors, 5, 4, 2)))


SIGNATURE = """
    routing_logits routing_bias hidden_states hidden_states_scale gemm1_weights gemm1_weights_scale gemm2_weights
    gemm2_weights_scale num_experts top_k n_group topk_group intermediate_size local_expert_offset local_num_experts
    routed_scaling_factor routing_method_type use_shuffled_weight weight_layout do_finalize enable_pdl
    tune_max_num_tokens fp8_quantization_type num_fused_shared_experts activation_type norm_topk_prob routing_replay_out
    gemm1_alpha gemm1_beta gemm1_clamp_limit output valid_hidden_size valid_intermediate_size
"""


@pytest.mark.parametrize("device", DEVICES)
def test_the_whole_signature_of_0_7_8_by_position(device):
    parameters = inspect.signature(flashinfer.trtllm_fp8_block_scale_moe).parameters.values()
    assert [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == SIGNATURE.split()

    tensors, output = problem(device), torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16, device=device)
    replay = torch.full((TOKENS + 3, 8), -7, dtype=torch.int16, device=device)
    for wanted in (None, replay):
        rest = 2, False, 0, True, None, 64, 1, 0, 3, True, wanted, None, None, None, output.zero_(), HIDDEN, 128
        keywords = {"gemm1_bias": None, "gemm2_bias": None, "workspace_buffer": output.new_empty(8, dtype=torch.uint8)}
        arguments = *tensors.values(), 256, 8, 8, 4, 128, OFFSET, 32, FACTOR, *rest
        assert flashinfer.trtllm_fp8_block_scale_moe(*arguments, **keywords, precision="high") is output
        assert_rows(output, answer(tensors, OFFSET, FACTOR))
    assert replay.tolist() == deepseek_routing(tensors)[1].tolist() + [[-7] * 8] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_biases_of_the_experts(device):
    tensors = problem(device)
    tensors["gemm1_bias"], tensors["gemm2_bias"] = (size * torch.randn(32, 256, device=device) for size in (10, 1000))
    assert_rows(trtllm(tensors, precision="high"), answer(tensors, OFFSET, FACTOR))


def clamped_swiglu(gemm1_alpha=1.0, gemm1_beta=0.0, gemm1_clamp_limit=torch.inf):
    def activation(gate, up, expert):
        alpha, beta, limit = (
            float(torch.as_tensor(each).expand(32)[expert]) for each in (gemm1_alpha, gemm1_beta, gemm1_clamp_limit)
        )
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(alpha * gate) * (up + beta)

    return activation


@pytest.mark.parametrize("form", [float, np.float32, lambda value: torch.full((32,), value)])
@pytest.mark.parametrize(
    "given",
    [
        {"gemm1_clamp_limit": 3.0},
        {"gemm1_alpha": 1.702, "gemm1_beta": 1.0, "gemm1_clamp_limit": 3.0},
        {"gemm1_beta": 1.0},
        {"gemm1_alpha": 0.25},
        {"gemm1_beta": -0.5, "gemm1_clamp_limit": 3.0},
    ],
)
def test_one_gated_activation_for_all_experts(given, form):
    tensors = problem()
    got = trtllm(tensors, precision="high", **{name: form(value) for name, value in given.items()})
    assert_rows(got, answer(tensors, OFFSET, FACTOR, activation=clamped_swiglu(**given)))


def values_for_each_expert(device):
    spans = {"gemm1_alpha": (0.1, 2), "gemm1_beta": (4, -4), "gemm1_clamp_limit": (9, 1)}
    return {name: torch.linspace(*span, 32, device=device) for name, span in spans.items()}


@pytest.mark.parametrize("tokens", [3, pytest.param(2048, marks=pytest.mark.gpu)])
def test_a_gated_activation_for_each_expert(backend, device, tokens, monkeypatch):
    monkeypatch.setattr(layer, "moe", partial(layer.moe, backend=backend))
    tensors, given = problem(device, tokens), values_for_each_expert(device)
    tensors["routing_bias"][OFFSET : OFFSET + 32] += 0.3  # most routes are local
    expected = answer(tensors, OFFSET, FACTOR, activation=clamped_swiglu(**given))
    assert_rows(trtllm(tensors, precision="high", **given), expected)


@pytest.mark.parametrize("name", ["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"])
def test_the_other_two_keep_their_defaults(device, name):
    tensors, given = problem(device), {name: values_for_each_expert(device)[name]}
    expected = answer(tensors, OFFSET, FACTOR, activation=clamped_swiglu(**given))
    assert_rows(trtllm(tensors, precision="high", **given), expected)


@pytest.mark.gpu
def test_values_on_a_gpu_are_read_there_with_no_wait():
    tensors, given = problem("cuda"), values_for_each_expert("cuda") | {"gemm1_beta": 0.5}
    on_cpu = trtllm(tensors, precision="high", **values_for_each_expert("cpu") | {"gemm1_beta": 0.5})
    assert_rows(on_cpu, answer(tensors, OFFSET, FACTOR, activation=clamped_swiglu(**given)))
    options = {"precision": "high", "routing_replay_out": torch.empty(TOKENS, 8, dtype=torch.int16, device="cuda")}
    trtllm(tensors, **given, **options)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a wait would fail the capture
        got = trtllm(tensors, **given, **options)
    given["gemm1_clamp_limit"].mul_(2), given["gemm1_alpha"].add_(0.5)
    graph.replay()
    assert_rows(got, answer(tensors, OFFSET, FACTOR, activation=clamped_swiglu(**given)))
