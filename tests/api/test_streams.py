"""CUDA graphs, streams and devices."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import turnout
from support.cases import FORMATS, Problem, plain

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unpoisoned")]


@pytest.fixture(params=FORMATS)
def problem(request, kernel_backend, device):
    return Problem(plain(request.param, kernel_backend), device, kernel_backend)


@pytest.mark.parametrize("tokens", [1, 8, 333])
def test_a_graph_follows_its_inputs_and_owns_its_memory(problem, tokens):
    problem.draw(tokens)
    x, logits, graph = problem.x, problem.logits, torch.cuda.CUDAGraph()
    turnout.warmup(turnout.moe, *problem.args, **problem.options, max_tokens=tokens, progress=False)
    with torch.cuda.graph(graph):
        out = problem.run()

    problem.draw(900)
    problem.run()
    canary = torch.ones(2**22, device=x.device)
    for first in range(0, 500, 50):
        problem.draw(900)
        problem.x, problem.logits = (new[first : first + tokens].clone() for new in (problem.x, problem.logits))
        x.copy_(problem.x)
        logits.copy_(problem.logits)
        graph.replay()
        assert torch.equal(out, problem.run())
    problem.check(out)
    assert canary.eq(1).all()


@pytest.mark.parametrize("tokens", [1, 8, 333])
def test_ten_thousand_replays_give_the_bits_of_single_calls(problem, tokens):
    """They queue up behind each other, and no two that follow each other have the same inputs."""
    problem.draw(100 * tokens)
    xs, all_logits = (each.unflatten(0, (100, tokens)) for each in (problem.x, problem.logits))
    problem.x, problem.logits = xs[0].clone(), all_logits[0].clone()
    expected = torch.stack(
        [turnout.moe(x, each, *problem.args[2:], **problem.options) for x in xs for each in all_logits[:10]]
    ).unflatten(0, (100, 10))
    problem.check(problem.run())

    turn, right = (torch.zeros(1, dtype=torch.int64, device=xs.device) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        which, routing = turn % 100, (turn + turn // 100) % 10
        problem.x, problem.logits = xs[which][0], all_logits[routing][0]
        right += problem.run().eq(expected[which, routing][0]).all()
        turn += 1
    for _ in range(10_000):
        graph.replay()
    assert right.item() == 10_000


@pytest.mark.parametrize("tokens", [1, 333])
def test_two_streams_give_the_same_bits_every_time(problem, tokens):
    problem.draw(tokens)
    batches = [(problem.x, problem.logits), (-problem.x, -problem.logits)]
    expected = [turnout.moe(*batch, *problem.args[2:], **problem.options) for batch in batches]
    problem.check(expected[0])

    streams, results = [torch.cuda.Stream() for _ in batches], []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # lets work queue up, so that the streams do overlap
    for _ in range(50):
        for stream, batch, right in zip(streams, batches, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((turnout.moe(*batch, *problem.args[2:], **problem.options), right))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in results)


@triton.jit
def hold_multiprocessor(flag):
    """With 32 warps it leaves no room for a GEMM's block. It gives up after some seconds, and says so in the flag."""
    waited = 0
    while (tl.atomic_add(flag, 0) == 0) & (waited < 5000):
        tl.inline_asm_elementwise("nanosleep.u32 1000000; // $0", "=r", [], tl.int32, False, 1)
        waited += 1
    tl.atomic_max(flag + 1, waited // 5000)


@pytest.mark.parametrize("tokens", [1, 900])
def test_the_layer_finishes_while_other_work_holds_multiprocessors(problem, tokens, device):
    problem.draw(tokens)
    expected, flag = problem.run(), torch.ones(2, dtype=torch.int32, device=device)
    held = torch.cuda.get_device_properties(device).multi_processor_count * 3 // 4
    hold_multiprocessor[(held,)](flag, num_warps=32)  # loading a kernel waits for running ones, so load all first
    flag.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_multiprocessor[(held,)](flag, num_warps=32)
    with torch.cuda.stream(torch.cuda.Stream()):
        actual = problem.run()
        flag[:1].fill_(1)
    torch.cuda.synchronize()
    assert flag.tolist() == [1, 0]
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("tokens", [1, 45])
def test_the_host_never_waits(tokens, kernel_backend, device):
    case = replace(plain("dense", kernel_backend), shared={"size": 64}, placement="map")
    problem = Problem(case, device, kernel_backend, tokens)
    status = torch.zeros(1, dtype=torch.int32, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = problem.run(status=status, max_scratch_bytes=2**30)
        routing = turnout.route(problem.logits, problem.router)
        plan = turnout.plan(routing.expert_ids, 6, placement=problem.experts.placement)
        turnout.grouped_mm(problem.x, problem.experts.gate_up, plan, backend=kernel_backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    problem.check(actual)


def test_torch_compile_with_cuda_graphs(device):
    problem = Problem(plain("dense", None), device, tokens=8)
    compiled = torch.compile(lambda x, logits: turnout.moe(x, logits, *problem.args[2:]), mode="reduce-overhead")
    for _ in range(4):
        problem.x = problem.x.roll(1, 1)
        assert torch.equal(compiled(problem.x, problem.logits), problem.run())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_goes_to_the_device_of_the_tensors():
    problem = Problem(plain("dense", None), torch.device("cuda", 1))
    problem.check(problem.run())
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_first_calls_from_many_threads_while_the_gpu_is_busy(kernel_backend, device, unpoisoned):
    """Loading a kernel waits for the GPU, so the later threads find the first in the middle of that."""
    problem = Problem(
        replace(plain("dense", kernel_backend), router=turnout.Router(2, scale=1.375)), device, kernel_backend, 32
    )
    hook = triton.knobs.runtime.add_stages_inspection_hook

    def call(tokens):
        time.sleep((tokens - 24) / 4)
        return turnout.moe(problem.x[:tokens], problem.logits[:tokens], *problem.args[2:], backend=kernel_backend)

    torch.cuda._sleep(6 * 10**9)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(call, range(24, 32)))
    whole = problem.run()
    problem.check(whole)
    assert all(torch.equal(result, whole[: len(result)]) for result in (*results, call(24)))
    assert triton.knobs.runtime.add_stages_inspection_hook is hook
