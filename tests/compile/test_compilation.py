"""Every kernel compiles for its GPUs, none of which is needed. The interpreter is off only in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.cases import FORMATS, FULLEST_CASES
from support.compiler import GPUS, control_flow, loops_around

HOPPER_SHARDS = 4
AMPERE_TURNS = 17  # each GPU gets a few cases, of different formats

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="it is no different with a GPU")]


def run(script, *args):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"support.{script}", *map(str, args)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    complaints = [line for line in done.stdout.splitlines() if not line.startswith("ok")]
    assert done.returncode == 0, "\n".join([*complaints, done.stderr[-4000:]])
    return done.stdout


@pytest.mark.parametrize("capability", GPUS)
def test_triton_kernels(capability):
    """All variants on all GPUs would take too long, so the cases take turns."""
    compiled = run("compile_survey", capability, "triton", list(GPUS).index(capability), len(GPUS))
    assert all(name in compiled for name in (*FORMATS, "combine_routes", "place_routes", "multiply_router"))


@pytest.mark.parametrize("capability", GPUS)
def test_gradient_kernels(capability):
    compiled = run("compile_gradients", capability, list(GPUS).index(capability), len(GPUS))
    assert all(name in compiled for name in ("dgrad_gemm", "wgrad_gemm", "activate_routes"))


@pytest.mark.parametrize("shard", range(HOPPER_SHARDS))
def test_hopper_kernels(shard):
    assert "hopper" in run("compile_survey", 90, "hopper", shard, HOPPER_SHARDS)


def test_hoppers_fullest_variants_fit_in_shared_memory():
    compiled = run("compile_fullest")
    assert all(str(case) in compiled for case in FULLEST_CASES)


@pytest.mark.parametrize(("capability", "turn"), [(80, 9), (86, 7), (89, 3), (120, 8)])
def test_ampere_kernels(capability, turn):
    assert "ampere_tiled_gemm" in run("compile_survey", capability, "ampere", turn, AMPERE_TURNS)


def test_blackwells_prefill_is_on_tcgen05_and_does_not_spill():
    assert run("compile_blackwell").count("ok") == 8


def test_each_check_can_fail():
    found = json.loads(run("faulty_kernels"))
    assert found.pop("sound") == []
    for flaw, complaints in found.items():
        assert any(flaw.split(",")[0] in complaint for complaint in complaints), (flaw, complaints)


def test_the_main_loop_is_the_innermost_around_a_product():
    program = [
        "LDL R0, [R1]",  # 0x00: the loop over tiles
        "@!P0 BRA 0x70",  # 0x10: the main loop, which starts with a wait
        "HMMA.16816.F32 R4, R8, R12, R4",
        "@P1 BRA 0x10",
        "STL [R1], R4",
        "@P2 BRA 0x0",
        "EXIT",
        "@!P0 BRA 0x70",  # 0x70: the wait
        "BRA 0x20",
    ]
    graph = control_flow({16 * line: text for line, text in enumerate(program)})
    assert loops_around({0x20}, graph) == [{0x10, 0x20, 0x30, 0x70, 0x80}]
