"""Seeded random layers against the oracle. For a long run on a GPU, which prints what each shard ran:

TURNOUT_CASES=2000 python -m pytest -n 16 -rP tests/api/test_properties.py
"""

import os
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

import turnout
from support.cases import CASES, FORMATS, FP32, Problem, has_packed_form, plain
from support.compiler import GPUS
from support.hardware import GLUON_BACKENDS, GLUON_HERE, GPU, HAS_GPU
from support.properties import NEAR_TIE, SHARDS, Trial, draws, for_all, kernel_backends, near_ties, shards
from turnout import Router, Routing, functional
from turnout.backends import torch as torch_backend
from turnout.convert.prepare import pack, unprepare
from turnout.dispatch import execute
from turnout.dispatch.calls import result_buffer
from turnout.dispatch.execute import routed_layer
from turnout.dispatch.selection import GLUON, refusal
from turnout.dryrun.meta import describe
from turnout.formats import PACKED

LONG_RUN = int(os.environ.get("TURNOUT_CASES", 0))
SIMPLEST = [shard for shard in SHARDS if str(shard) in ("bf16", "fp8", "mxfp4-gpt_oss")]
RANKS = (0, 16, 24)  # of LoRA
LEAST_FOR_GRADIENTS = 20  # tokens; with fewer, the routing's gradient is a few sums, which may all cancel
CPU, META = torch.device("cpu"), torch.device("meta")


def run_shard(shard, strategy, count, check):
    """`check` takes a draw and the backends. A GPU spends its time compiling for a shard, so draws are cheap."""
    count = -(-LONG_RUN // len(SHARDS)) or count
    seen, runs = set(), Counter()

    def check_if_new(draw):
        if draw.seed and draw not in seen and len(seen) < count:  # the first draw is all zeros, and some repeat
            backends = (*kernel_backends(shard, GLUON_HERE), *["torch"] * (len(seen) % 5 == 0))
            check(draw, backends)
            seen.add(draw)
            runs.update(backends)

    for_all(strategy, 2 * count + 20, str(shard), check_if_new)
    print(f"{shard}: {len(seen)} cases, {dict(runs)}")
    assert len(seen) == count


@pytest.mark.parametrize("shard", SIMPLEST if HAS_GPU and not LONG_RUN else SHARDS, ids=str)
def test_kernels(shard, device):
    strategy, count, shares = *((draws(shard), 20) if HAS_GPU else (draws(shard, 60 if GPU else 6, 1), 1)), []
    run_shard(shard, strategy, count, lambda draw, backends: shares.append(Trial(shard, draw, device).check(backends)))
    print(f"worst row at {max(shares):.0%} of its limit")


@pytest.mark.compiled
@pytest.mark.parametrize("check", [Trial.check_step, Trial.check_product], ids=["layer", "grouped_mm"])
@pytest.mark.parametrize("shard", SHARDS if LONG_RUN else SIMPLEST, ids=str)
def test_gradients(shard, check, device):
    rank = RANKS[SHARDS.index(shard) % len(RANKS)]
    strategy = draws(shard, *[] if HAS_GPU else [60], least_tokens=LEAST_FOR_GRADIENTS)
    count = 10 if HAS_GPU else 1
    run_shard(shard, strategy, count, lambda draw, backends: check(Trial(shard, draw, device, rank), backends))


def test_any_combination_in_pytorch():
    pairs = shards().flatmap(lambda shard: st.tuples(st.just(shard), draws(shard, 40)))
    for_all(pairs, 150, "any", lambda pair: Trial(*pair, CPU).check(["torch"]))


@pytest.mark.parametrize("check", [Trial.check_step, Trial.check_product], ids=["layer", "grouped_mm"])
def test_gradients_of_any_combination_in_pytorch(check):
    """These layers are too narrow for 16-bit rounding to average out, so they are in fp32."""

    def trials(shard):
        strategy = draws(shard, 40, least_tokens=LEAST_FOR_GRADIENTS)
        return st.tuples(st.just(shard), strategy, st.just(CPU), st.sampled_from(RANKS))

    for_all(shards(exact=True).flatmap(trials), 80, "any", lambda drawn: check(Trial(*drawn), ["torch"]))


@pytest.mark.parametrize("shard", SHARDS, ids=str)
def test_an_h100_would_take_each_shard_on_the_backends_meant(shard):
    def check(draw):
        trial = Trial(shard, draw, META)
        for backend in kernel_backends(shard, ["hopper"]):
            operation, args, options = trial.arguments(backend)
            call = describe(operation, *args, **options)
            assert refusal(backend, routed_layer(call, result_buffer(call), GPUS[90])) is None

    for_all(draws(shard, 40), 5, str(shard), check)


def zeroed_row(forward, layer):
    forward(layer)
    layer.out[-1] = 0


def swapped_gate_and_up(forward, layer):
    gate_up = layer.experts.gate_up
    if layer.experts.layout == "interleaved":
        swap = torch.arange(gate_up.shape[1], device=layer.x.device) ^ 1
        swapped = replace(unprepare(layer.experts), gate_up=unprepare(gate_up).map(lambda tensor: tensor[:, swap]))
        forward(layer._replace(experts=pack(swapped) if gate_up.format in PACKED else swapped))
    else:
        forward(layer._replace(experts=replace(layer.experts, layout="up_gate")))


def dropped_route(forward, layer):
    routing = layer.routing if isinstance(layer.routing, Routing) else torch_backend.route(layer.routing, None)
    ids = routing.expert_ids.clone()
    ids[-1, -1] = -1
    forward(layer._replace(routing=Routing(ids, routing.weights)))


@pytest.mark.parametrize("shard", SIMPLEST, ids=str)
@pytest.mark.parametrize("fault", [zeroed_row, swapped_gate_and_up, dropped_route])
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.compiled), *GLUON_BACKENDS])
def test_a_planted_fault_is_caught(backend, fault, shard, device, monkeypatch):
    def run():
        for_all(draws(shard, 40, 1), 3, str(shard), lambda draw: Trial(shard, draw, device).check([backend]))

    def start_with_fault(run, layer, *more):
        fault(lambda changed: start(run, changed, *more), layer)

    run()
    start = execute._start
    monkeypatch.setattr(execute, "_start", start_with_fault)
    monkeypatch.setattr(execute, "is_one_script", lambda call: False)  # a script of the whole call would hide the fault
    monkeypatch.setattr(functional, "find_script", lambda *_: None)
    with pytest.raises(AssertionError, match=f"{backend}: a row is off"):
        run()


def test_near_ties_are_those_that_decide_a_choice():
    close, router = 1 + NEAR_TIE, Router(1, score="sigmoid", num_groups=2, group_score="max")
    logits = torch.tensor([[1, close, 0, -1], [1, 0, close, 0], [2, 1, close, 1]])
    assert near_ties(logits, router, None).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "name",
    [
        *FORMATS,
        *(
            pytest.param(name, marks=pytest.mark.compiled)
            for name in ("fp8-flashinfer-high", "mxfp4-deepseek_v4", "mxfp4-fp8-gpt_oss", "fp8-by_channel-528")
        ),
    ],
)
def test_an_invariant_token_has_the_same_bits_alone_and_in_any_batch(name, backend, device):
    """Batches are drawn from one pool. Some repeat a few tokens, which changes how the experts' rows are tiled."""
    case = plain(name, backend) if name in FORMATS else next(case for case in CASES if str(case) == name)
    case = replace(case, prepared=has_packed_form(case.format) and backend in GLUON)
    is_slow = backend != "torch" and not HAS_GPU
    pool = 5 if is_slow else 2100 if backend == "torch" else 5000
    problem = Problem(replace(case, sizes=(3, 128, 64)) if is_slow else case, device, backend, pool)
    options = problem.options | {"batch_invariant": True, "out_dtype": FP32}

    def run(tokens):
        scale = {"x_scale": options["x_scale"][tokens]} if "x_scale" in options else {}
        x = problem.x.view(torch.uint8)[tokens].view(problem.x.dtype)
        return turnout.moe(x, problem.logits[tokens], *problem.args[2:], **options | scale).view(torch.int32)

    whole = run(torch.arange(pool, device=device))
    assert whole.view(FP32).isfinite().all() and whole.any()

    def check(drawn):
        size, kinds, seed = drawn
        tokens = (torch.randint(kinds, (size,), generator=torch.Generator().manual_seed(seed)) + seed) % pool
        for batch in (tokens.to(device), tokens[-1:].to(device)):
            assert torch.equal(run(batch), whole[batch])

    fast = HAS_GPU and backend != "torch"
    sizes = st.one_of([st.integers(2, most) for most in ((8, 64, 600, 6000) if fast else (8,))])
    batches = st.tuples(sizes, st.sampled_from([pool, 3, 40]), st.integers(0, 2**20))
    for_all(batches, 60 if fast else 2 if is_slow else 8, name, check)
