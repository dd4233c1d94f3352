import re
from dataclasses import replace

import pytest
import torch

import turnout
from support.cases import FORMATS, FP32, Problem, plain


def need(problem, tokens):
    problem.draw(tokens)
    return turnout.explain(*problem.args, **problem.options).scratch_bytes


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"shared": {"size": 64}, "inputs": ("shared_scale", "expert_ids")},
        {"format": "fp8_block", "inputs": ("x_scale",)},
    ],
    ids=["plain", "shared", "fp8"],
)
def test_chunks_cover_the_batch_within_the_cap(changes, backend, device):
    problem = Problem(replace(plain("dense", backend), **changes), device, backend)
    cap = max(need(problem, tokens) for tokens in (5, 16))
    problem.draw(37)
    report = turnout.explain(*problem.args, **problem.options, max_scratch_bytes=cap)
    assert report.chunks > 1 and report.scratch_bytes <= cap
    problem.check(problem.run(max_scratch_bytes=cap))


def test_the_error_for_a_small_cap_gives_one_that_works(backend, device):
    problem = Problem(plain("dense", backend), device, backend, tokens=32)
    with pytest.raises(ValueError, match=r"max_scratch_bytes: expected at least \d+, which 16 tokens need") as raised:
        problem.run(max_scratch_bytes=100)
    problem.check(problem.run(max_scratch_bytes=int(re.search(r"\d+", str(raised.value))[0])))


def test_chunks_change_no_bit_of_an_invariant_batch(backend, device):
    problem = Problem(replace(plain("dense", backend), options={"batch_invariant": True}), device, backend)
    cap = need(problem, 16)
    problem.draw(48)
    assert torch.equal(problem.run(max_scratch_bytes=cap, out_dtype=FP32), problem.run(out_dtype=FP32))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("cap", [None, 2**22])
def test_memory_stays_within_what_explain_says(format, cap, kernel_backend, device):
    problem = Problem(plain(format, kernel_backend), device, kernel_backend, tokens=8192)
    options = {"out": torch.empty_like(problem.x), "max_scratch_bytes": cap}
    bound = turnout.explain(*problem.args, **problem.options, **options).scratch_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    problem.run(**options)
    assert 0 < torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= bound <= (cap or bound)
    problem.check(options["out"])
