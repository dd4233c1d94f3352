import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import triton

import turnout
from support.cases import CASES, FORMATS, Case, Problem, plain
from support.compiler import GPUS
from support.gradients import adapted
from support.pretend import empty_batch, pretend_gpu
from support.tiny_models import build
from turnout.backends.common import compiling
from turnout.backends.common.launch import Launch, record
from turnout.device import gpu_of
from turnout.dispatch.calls import inputs
from turnout.dryrun import meta, variants
from turnout.integrations.transformers import quantize_experts, register

CPU = torch.device("cpu")


@pytest.fixture
def compilations(monkeypatch):
    """Each kernel that Triton did not have in memory, even if its code was cached on disk."""
    names, compile = [], triton.JITFunction._do_compile

    def noted(kernel, *args, **options):
        names.append(kernel.__name__)
        return compile(kernel, *args, **options)

    monkeypatch.setattr(triton.JITFunction, "_do_compile", noted)
    return names


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_nothing_compiles_after_warming_up_a_layer(format, kernel_backend, device, compilations):
    problem = Problem(plain(format, kernel_backend), device, kernel_backend, tokens=1)
    assert turnout.warmup(turnout.moe, *problem.args, **problem.options, max_tokens=4097) > 0
    compilations.clear()
    problem.draw(4097)
    for tokens in (*range(1, 300), *range(300, 4097, 37), 4096, 4097):
        turnout.moe(problem.x[:tokens], problem.logits[:tokens], *problem.args[2:], **problem.options)
    problem.check(problem.run(max_scratch_bytes=2**21))
    assert compilations == []


@pytest.mark.gpu
def test_nothing_compiles_after_warming_up_grouped_mm(kernel_backend, device, compilations):
    problem = Problem(Case("bf16", router=turnout.Router(5)), device, tokens=2049)
    x, weight, ids = problem.x, problem.experts.gate_up, turnout.route(problem.logits, problem.router).expert_ids.long()
    turnout.warmup(turnout.grouped_mm, x[:1], weight, ids[:1], backend=kernel_backend, max_tokens=2049)
    compilations.clear()
    for tokens in (*range(1, 130), *range(130, 2050, 19)):
        turnout.grouped_mm(x[:tokens], weight, ids[:tokens], backend=kernel_backend)
    assert compilations == []


@pytest.mark.gpu
def test_nothing_compiles_after_warming_up_lora(device, compilations):
    problem = Problem(Case("bf16"), device, tokens=130)
    experts = adapted(problem.experts, 4)
    assert turnout.warmup(turnout.moe, *problem.args[:3], experts, max_tokens=130) > 0
    compilations.clear()
    with torch.no_grad():
        for tokens in range(1, 131):
            turnout.moe(problem.x[:tokens], problem.logits[:tokens], problem.router, experts)
    assert compilations == []


@pytest.mark.parametrize("operation", ["moe", "grouped_mm"])
@torch.no_grad()
def test_a_rehearsal_of_lora_launches_what_the_call_does(operation, device):
    problem = Problem(Case("bf16"), device)
    experts, ends = adapted(problem.experts, 4), torch.arange(6, dtype=torch.int32, device=device)
    args, options = (*problem.args[:3], experts), {"backend": "triton"}
    if operation == "grouped_mm":
        args, options = (problem.x, experts.gate_up), options | {"ends": ends}
    with record() as real:
        getattr(turnout, operation)(*args, **options)
    call = meta.describe(getattr(turnout, operation), *args, **options)
    rehearsed = variants.launches(call, gpu_of(device), len(problem.x))
    assert [(each.name, each.programs) for each in rehearsed] == [(each.name, each.programs) for each in real] != []


@pytest.mark.parametrize(
    ("name", "experts", "top_k", "capability"),
    [
        ("bf16", 128, 8, 90),
        ("bf16", 40, 24, 90),
        ("bf16-llama4", 16, 1, 90),
        ("fp8-flashinfer", 8, 4, 90),
        ("mxfp4-fp8-gpt_oss-prepared", 3, 2, 90),
        ("mxfp4", 33, 6, 86),
        ("fp8-flashinfer", 8, 4, 89),
    ],
)
def test_the_counts_that_are_tried_find_every_variant_that_any_count_needs(
    name, experts, top_k, capability, unpoisoned
):
    case = next(case for case in CASES if str(case) == name)
    case = replace(case, sizes=(experts, *case.sizes[1:]), router=replace(case.router, top_k=top_k))
    problem, gpu = Problem(case, CPU), GPUS[capability]
    with pretend_gpu(gpu) as (_, started):
        found = variants.distinct_launches(meta.describe(turnout.moe, *problem.args, **problem.options), gpu, 3000)
        for tokens in (*range(1, 700), *range(700, 3001, 23)):
            args, options = empty_batch(problem, tokens)
            turnout.moe(*args, **options)
    assert set(found) == {variant for variant, *_ in started}


def tiny_model(kind):
    if kind == "module":
        layer = turnout.nn.MoE(128, 128, 8, turnout.Router(2, score="sigmoid"), choice_bias=True, shared_size=64)
        return torch.nn.Sequential(
            layer.bfloat16()
        ), lambda tokens: torch.zeros(tokens, 128).bfloat16().requires_grad_()
    register()
    model = build("qwen3_moe").bfloat16()
    model.set_experts_implementation("turnout")
    if kind == "lora":
        quantize_experts(model, "mxfp4")
        turnout.nn.add_lora(model, 4)
    return model, lambda tokens: torch.zeros(1, tokens, dtype=torch.int64)


@pytest.mark.parametrize("kind", ["module", "dense", "lora"])
def test_a_model_needs_no_kernel_that_warmup_left_out(kind, unpoisoned, monkeypatch):
    (model, batch), loaded = tiny_model(kind), set()
    model.train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    monkeypatch.setenv("TURNOUT_BACKGROUND", "0")
    monkeypatch.setattr(compiling, "is_cached", lambda variant: False)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(sys.modules["turnout.dryrun.warmup"], "gpu_of", lambda _: GPUS[90])
    with pretend_gpu() as (_, started):
        with patch.object(Launch, "load", lambda launch, capability: loaded.add(launch.variant(capability))):
            assert turnout.warmup(model, max_tokens=1100, training=False, progress=False) == len(loaded)
            for_inference = len(loaded)
            assert turnout.warmup(model, max_tokens=1100, progress=False) == len(loaded) > for_inference
        assert not started and all(each.training for each in model.modules())
        assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
        for tokens in (1, 2, 3, 6, 20, 70, 150, 400, 1100):
            with torch.no_grad():
                model(batch(tokens))
            out = model(batch(tokens))
            getattr(out, "logits", out).sum().backward()
    assert started and {variant for variant, *_ in started} <= loaded


def test_a_module_needs_an_example_that_reaches_turnout():
    with pytest.raises(ValueError, match="args: expected an example call of Linear"):
        turnout.warmup(torch.nn.Linear(2, 2), max_tokens=8)
    with pytest.raises(ValueError, match="args: expected an example with at least one token for Turnout"):
        turnout.warmup(torch.nn.Linear(2, 2), torch.zeros(1, 2), max_tokens=8)
    assert turnout.warmup(turnout.nn.MoE(16, 16, 4, turnout.Router(2)), max_tokens=8) == 0


@pytest.mark.gpu
def test_nothing_compiles_after_warming_up_a_module_for_training(device, compilations):
    layer = turnout.nn.MoE(256, 128, 6, turnout.Router(2), device=device, dtype=torch.bfloat16)
    assert turnout.warmup(layer, max_tokens=1500) > 0
    compilations.clear()
    for tokens in (*range(1, 80), *range(80, 1500, 41)):
        layer(torch.randn(tokens, 256, device=device).bfloat16().requires_grad_()).sum().backward()
    assert compilations == []


def test_resizing_keeps_layouts():
    problem = Problem(Case("fp8", "fp8_block", inputs=("x_scale", "choice_bias")), CPU)
    wide = problem.logits.new_zeros(21, 16)
    call = meta.describe(turnout.moe, problem.x, wide[:, 1:7], *problem.args[2:], **problem.options)
    larger = meta.resized(call, 1000)
    logits = larger.routing.logits
    assert (logits.shape, logits.stride(), logits.data_ptr() % 16) == ((1000, 6), (16, 1), 4)
    assert (larger.x_scale.shape, larger.x_scale.stride()) == ((1000, 2), (1, 1000))
    assert sum(tensor.is_meta for tensor in inputs(larger)) == 3


def test_on_a_cpu_there_is_nothing_to_compile_but_arguments_are_checked():
    problem = Problem(Case("bf16"), CPU)
    assert turnout.warmup(turnout.moe, *problem.args, max_tokens=100) == 0
    with pytest.raises(ValueError, match="max_tokens: expected at least 1, got 0"):
        turnout.warmup(turnout.moe, *problem.args, max_tokens=0)
    with pytest.raises(ValueError, match=r"operation: expected one of turnout\.moe, .* got quantize"):
        turnout.warmup(turnout.quantize, *problem.args, max_tokens=1)
    with pytest.raises(ValueError, match="precision: expected one of"):
        turnout.warmup(turnout.moe, *problem.args, precision="low", max_tokens=1)
