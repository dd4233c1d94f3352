"""The emulator rounds as PyTorch does, and catches each kind of fault when one is planted in a real kernel's PTX."""

import re

import numpy as np
import pytest
import torch

from support.cases import Case, Problem
from support.emulator import Fault, numbers, running
from support.hardware import HOPPER, IS_EMULATED

NARROW = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
TRITON_FAULTS = {
    "no barrier": (r"bar\.sync\s+0;", "", "Race: .* has no barrier after it"),
    "no wait for a copy": (r"cp\.async\.wait_group\s+\d+", "cp.async.wait_group 99", "Race: .* is asynchronous"),
    "far store": (r"(st\.global\S+ \[ %rd\d+ \+) 0", r"\1 4096", "outside every argument"),
    "misaligned copy": (r"(cp\.async\.cg.*%rd\d+ \+) 0", r"\1 8", "Misaligned"),
    "far shared load": (r"(ldmatrix.*\[%r\d+)\]", r"\1+1048576]", "outside shared memory"),
    "sums not cleared": (r"mov\.b32\s+%r\d+, 0f00000000;", "", "off"),
    "unknown instruction": (r"\badd\.s32", "add.cc.s32", "does not know `add.cc.s32"),
}
HOPPER_FAULTS = {
    "no wait for products": (r"(wgmma\.wait_group\S+)\s+\d+", r"\1 99", "not been waited for"),
    "too many bytes expected": (r"(expect_tx.*), \d+", r"\1, 65552", "Deadlock"),
    "too few arrivals expected": (r"(mbarrier\.init.*), 97", r"\1, 33", "Race|gets more"),
    "no wait for copies": (r"cp\.async\.mbarrier\.arrive\.noinc(\S+)", r"mbarrier.arrive\1 _,", "is asynchronous"),
    "mbarrier in the ring": (r"mbarrier\.init.*", r"\g<0> mbarrier.init.shared.b64 [global_smem], 1;", "an mbarrier"),
    "count never reached": (r"(ld\.acquire\S+) (%r\d+).*", r"\g<0> mov.b32 \2, 0;", "Deadlock"),
}


@pytest.mark.parametrize("type", NARROW)
def test_rounding(type):
    """Every value, every tie between two, and what lies just beside a tie."""
    values = np.unique(numbers.FLOATS[type].values[np.isfinite(numbers.FLOATS[type].values)])
    ties = values[1:] / 2 + values[:-1] / 2
    given = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    expected = torch.from_numpy(given).to(NARROW[type]).float().numpy()
    assert np.array_equal(numbers.decode(numbers.encode(given, type), type), expected)


def check_caught(fault, kernel, problem, monkeypatch):
    pattern, replacement, complaint = fault
    problem.check(problem.run())
    load = running._load
    monkeypatch.setattr(running, "_load", lambda ptx: load(re.sub(pattern, replacement, ptx) if kernel in ptx else ptx))
    with pytest.raises((Fault, NotImplementedError, AssertionError), match=complaint):
        problem.check(problem.run())


@pytest.mark.skipif(not IS_EMULATED, reason="needs the emulator")
@pytest.mark.parametrize("fault", TRITON_FAULTS)
def test_a_fault_in_the_triton_gemm_is_caught(fault, device, monkeypatch):
    check_caught(TRITON_FAULTS[fault], "grouped_gemm", Problem(Case("bf16"), device, "triton"), monkeypatch)


@pytest.mark.skipif(not IS_EMULATED, reason="needs the emulator")
@pytest.mark.parametrize("backend", [HOPPER])
@pytest.mark.parametrize("fault", HOPPER_FAULTS)
def test_a_fault_in_the_tiled_gemm_is_caught(fault, backend, device, monkeypatch):
    check_caught(HOPPER_FAULTS[fault], "hopper_tiled_gemm", Problem(Case("bf16"), device, backend), monkeypatch)
