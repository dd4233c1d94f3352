from types import SimpleNamespace

import pytest
import torch
import triton

import turnout
from support.cases import FORMATS, Case, Problem, plain
from support.compiler import GPUS
from support.gradients import adapted
from turnout.backends.common.launch import record
from turnout.device import gpu_of
from turnout.dispatch.calls import inputs
from turnout.dryrun import meta, variants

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


def test_the_search_finds_every_variant_in_few_probes(monkeypatch):
    thresholds, probes = (2, 17, 100, 101, 103, 1000, 5000, 5001, 16384), []

    def launches(call, gpu, tokens):
        probes.append(tokens)
        return [SimpleNamespace(tile=sum(tokens >= threshold for threshold in thresholds))]

    monkeypatch.setattr(variants, "launches", launches)
    monkeypatch.setattr(variants, "signature", lambda launch, gpu: launch.tile)
    assert sorted(launch.tile for launch in variants.distinct_launches(None, GPUS[90], 16384)) == list(range(10))
    assert len(probes) < 300 and max(probes) == 16384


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
