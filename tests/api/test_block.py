"""`moe_block` and `router_logits`."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import turnout
from support.compiler import GPUS
from support.pretend import pretend_gpu
from turnout import LoadedLayer, Placement, Router, reference, testing
from turnout.backends.common import logits as kernels
from turnout.backends.common import replay
from turnout.dispatch import execute
from turnout.dispatch.calls import result_buffer
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import distinct_launches, launches

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GROUPED = Router(2, score="sigmoid", num_groups=2, top_groups=1)


@pytest.fixture(params=["torch", "triton"])
def projector(request):
    return request.param


@pytest.fixture
def early_tiles(monkeypatch):
    """Every tile, and the unsplit product, within 9 tokens."""
    monkeypatch.setattr(kernels, "TILES", dict(zip((2, 4, 8), kernels.TILES.values(), strict=True)))
    monkeypatch.setattr(kernels, "_MOST_SPLIT", 8)
    monkeypatch.setattr(replay, "_LIBRARY", replay._Library())  # scripts remember their tiles


def random(rows, columns, device, seed, dtype=BF16, gain=1.0):
    return (testing.random_rows(rows, columns, dtype=FP32, device=device, seed=seed) * gain).to(dtype)


def make_layer(device, hidden=576, router=Router(2), **fields):  # noqa: B008
    shared = testing.random_experts(1, hidden, 64, device=device, seed=1)
    weight = random(8, hidden, device, 2, gain=hidden**-0.5)
    experts = testing.random_experts(6, hidden, 64, device=device, shared=shared)
    return LoadedLayer(
        experts=experts,
        router=router,
        router_weight=weight[:6],
        router_bias=weight[6, :6] * 8,
        shared_gate=weight[7],
        **fields,
    )


def run_block(layer, x, **options):
    tensors = {name: getattr(layer, name) for name in ("router_bias", "shared_gate", "choice_bias")}
    return turnout.moe_block(x, layer.router_weight, layer.router, layer.experts, **tensors | options)


def oracle(layer, x):
    logits = x.double() @ layer.router_weight.double().T + layer.router_bias.double()
    scale = (x.double() @ layer.shared_gate.double()).sigmoid()
    return reference.moe(x, logits, layer.router, layer.experts, choice_bias=layer.choice_bias, shared_scale=scale)


def assert_like_fp32(actual, x, weight, bias):
    """A weight that was rounded to 16 bits, or cut to two terms of bf16, is outside this."""
    expected = x.double() @ weight.double().T + bias.double()
    bound = 2**-22 * (x.double().abs() @ weight.double().abs().T + bias.double().abs())
    assert actual.dtype == FP32 and actual.shape == expected.shape and ((actual - expected).abs() <= bound).all()


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP16, FP16), (BF16, FP32), (FP16, BF16), (FP32, FP16), (FP32, FP32)])
def test_logits_have_the_accuracy_of_fp32(dtypes, device, projector):
    x, weight = random(3, 300, device, 0, dtypes[0]), random(20, 300, device, 1, dtypes[1])
    bias = random(1, 20, device, 2, FP32)[0]
    assert_like_fp32(turnout.router_logits(x, weight, bias, backend=projector), x, weight, bias)
    if dtypes[1] == FP32:
        with pytest.raises(AssertionError):
            first = weight.to(BF16).float()
            assert_like_fp32(turnout.router_logits(x, first + (weight - first).to(BF16), bias), x, weight, bias)


@pytest.mark.parametrize(("experts", "hidden"), [(1, 1), (70, 520), (5, 4224)])
def test_every_tile_takes_any_size_and_strides(experts, hidden, device, early_tiles):
    weight, bias = random(hidden, experts, device, 1).T, random(experts, 2, device, 2)[:, 1]
    for tokens in (0, 1, 3, 5, 9):
        x = random(tokens, 2 * hidden, device, tokens)[:, ::2]
        assert_like_fp32(turnout.router_logits(x, weight, bias, backend="triton"), x, weight, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "hidden"), [(8, 4096), (128, 2880), (256, 7168), (512, 2048), (1000, 200)])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_logits_at_the_sizes_of_models(experts, hidden, dtype, device):
    weight, bias = random(experts, hidden, device, 1, dtype), random(1, experts, device, 2)[0]
    x = random(3000, hidden, device, 0)
    whole = turnout.router_logits(x, weight, bias, batch_invariant=True)
    for tokens in (1, 17, 33, 129, 1024, 1025):
        assert_like_fp32(turnout.router_logits(x[:tokens], weight, bias), x[:tokens], weight, bias)
        assert torch.equal(turnout.router_logits(x[-tokens:], weight, bias, batch_invariant=True), whole[-tokens:])


@pytest.mark.parametrize("router", [Router(2), GROUPED], ids=["plain", "grouped"])
def test_the_block_is_its_parts_and_is_near_the_oracle(router, device, backend, early_tiles):
    choice_bias = random(1, 6, device, 3, FP32, 0.1)[0] if router is GROUPED else None
    layer = make_layer(device, router=router, choice_bias=choice_bias)
    for tokens in (1, 9) if device.type == "cpu" else (1, 3, 5, 9, 300):
        x = random(tokens, 576, device, tokens)
        testing.assert_rows_close(run_block(layer, x, backend=backend), oracle(layer, x))
        logits = turnout.router_logits(x, layer.router_weight, layer.router_bias, backend=backend)
        parts = turnout.moe(x, logits, router, layer.experts, choice_bias=choice_bias, backend=backend)
        assert torch.equal(run_block(layer, x, shared_gate=None, backend=backend), parts)


def test_a_token_does_not_depend_on_its_batch(device, backend, early_tiles):
    """Beside NaN and huge rows, in other strides, and whether or not the module is trained or reports its routing."""
    module = turnout.nn.MoE.from_layer(make_layer(device, router=GROUPED))
    x, options = random(9, 576, device, 0), {"batch_invariant": True, "backend": backend, "out_dtype": FP32}
    x[0], x[2] = torch.nan, 1e30
    with torch.no_grad():
        whole = module(x, **options)
        assert torch.equal(module(x[8:].clone(), **options), whole[8:])
        assert torch.equal(module(x[3:6].T.contiguous().T, **options), whole[3:6])
    assert torch.equal(module(x[1:2], return_stats=True, **options)[0], whole[1:2])
    module.gate.register_forward_hook(lambda *_: None)
    assert torch.equal(module(x[6:8], **options), whole[6:8])


def test_no_row_of_a_wide_module_depends_on_its_batch(device):
    torch.manual_seed(0)
    module = turnout.nn.MoE(2048, 16, 64, Router(4), device=device, dtype=BF16).requires_grad_(False)
    x = random(32, 2048, device, 0)
    alone = torch.cat([module(row[None], batch_invariant=True, out_dtype=FP32) for row in x])
    assert torch.equal(module(x, batch_invariant=True, out_dtype=FP32), alone)


def test_gradients_are_the_oracles(device, projector):
    layer = make_layer(device, hidden=320)
    x, upstream = random(5, 320, device, 0), random(5, 320, device, 1, FP32)
    names = "router_weight", "router_bias", "shared_gate"
    found = []
    for run in (lambda layer, x: run_block(layer, x, backend=projector)), oracle:
        leaves = [each.clone().requires_grad_() for each in (x, *(getattr(layer, name) for name in names))]
        y = run(replace(layer, **dict(zip(names, leaves[1:], strict=True))), leaves[0])
        found.append(torch.autograd.grad((y * upstream).sum(), leaves))
    for actual, expected in zip(*found, strict=True):
        testing.assert_rows_close(actual.view(1, -1), expected.view(1, -1), limit=0.02)


def test_options_reach_the_block(device):
    layer, x = make_layer(device), random(40, 576, device, 0)
    expected = run_block(layer, x, batch_invariant=True)
    need = turnout.explain(
        turnout.moe_block, x[:16], layer.router_weight, layer.router, layer.experts, batch_invariant=True
    )
    chunked = run_block(layer, x, batch_invariant=True, max_scratch_bytes=need.scratch_bytes, out=torch.empty_like(x))
    assert torch.equal(chunked, expected) and run_block(layer, x[:0]).shape == (0, 576)

    codes, scale = testing.random_fp8_rows(40, 576, device=device)
    logits = turnout.router_logits(x, layer.router_weight, layer.router_bias)
    parts = turnout.moe(codes, logits, layer.router, layer.experts, x_scale=scale)
    assert torch.equal(run_block(layer, codes, x_scale=scale, router_input=x, shared_gate=None), parts)

    idle = replace(layer, experts=replace(layer.experts, placement=Placement(total=6, adds_shared=False)))
    alone = replace(layer, experts=replace(layer.experts, shared=None), shared_gate=None)
    assert torch.equal(run_block(idle, x), run_block(alone, x))
    with torch.autocast(device.type, torch.float16):
        assert torch.equal(turnout.router_logits(x, layer.router_weight, layer.router_bias), logits)


def test_tracers_see_the_block(device):
    layer, x = make_layer(device), random(7, 576, device, 0)
    compiled = torch.compile(run_block, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(layer, x), run_block(layer, x))
    experts, router = 7 * (2 + 1) * 2 * 3 * 576 * 64, 7 * 2 * 6 * 576
    with FlopCounterMode(display=False) as counter:
        run_block(layer, x)
    assert counter.get_total_flops() == experts + router
    with FlopCounterMode(display=False) as counter:
        run_block(layer, x.requires_grad_()).sum().backward()
    assert counter.get_total_flops() == 2 * (experts + router)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"router_weight": torch.zeros(5, 576)}, r"router_weight: expected shape \[6, 576\], got \[5, 576\]"),
        ({"router_weight": None}, "router_weight: expected a tensor"),
        ({"router_bias": torch.zeros(7)}, r"router_bias: expected shape \[6\]"),
        ({"router_input": torch.zeros(3, 576)}, r"router_input: expected shape \[2, 576\]"),
        ({"shared_gate": torch.zeros(1, 576)}, r"shared_gate: expected shape \[576\]"),
        ({"shared_scale": torch.zeros(2)}, "shared_scale: expected None, as shared_gate gives the scale"),
        ({"experts": testing.random_experts(6, 576, 16)}, "shared_gate: expected None, as there is no shared expert"),
        ({"router": Router(7)}, "router.top_k: expected at most the 6"),
    ],
)
def test_bad_input_is_named(changes, message):
    layer = make_layer("cpu")
    arguments = {name: getattr(layer, name) for name in ("router_weight", "router", "experts", "shared_gate")}
    with pytest.raises((TypeError, ValueError), match=message):
        turnout.moe_block(random(2, 576, "cpu", 0), **arguments | changes)


def test_bad_input_to_the_product_is_named():
    x = torch.zeros(2, 8)
    for args, message in [
        ((x[0], x), r"x: expected shape \[T, H\]"),
        ((x, x.double()), "weight: expected dtype"),
        ((x, x[:0]), "weight: expected 1 to 1024 experts"),
        ((x, x, x[0]), r"bias: expected shape \[2\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            turnout.router_logits(*args)


@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_a_block_is_one_script_and_warmup_finds_its_kernels(name, unpoisoned):
    layer = make_layer("cpu")
    args, options = (
        (layer.router_weight, layer.router, layer.experts),
        {"shared_gate": layer.shared_gate, "backend": name},
    )
    with pretend_gpu() as (library, started):
        example = describe(turnout.moe_block, torch.empty(2, 576, dtype=BF16), *args, **options)
        known = distinct_launches(example, GPUS[90], 5000)
        for tokens in (1, 2, 7, 33, 200, 1024, 1025, 4097, 4103):
            x, written = torch.empty(tokens, 576, dtype=BF16), library.count
            started.clear()
            turnout.moe_block(x, *args, **options)
            call = describe(turnout.moe_block, x, *args, **options)
            assert [each[:2] for each in started] == [
                (each.variant(90), each.programs) for each in launches(call, GPUS[90], tokens)
            ]
            assert library.count - written == (tokens != 4103) and {each[0] for each in started} <= known.keys()
            bound = execute.scratch_bytes(call, execute.routed_layer(call, result_buffer(call), GPUS[90]))
            assert started.scratch[1] - started.scratch[0] <= bound
