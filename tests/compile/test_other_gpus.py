"""`--as-sm`: a sample of the tests in the emulator, and as much of a Hopper GPU's disguise as shows without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.cases import CASES
from support.compiler import GPUS
from turnout.dispatch.selection import candidates

TESTS = Path(__file__).parents[1]
SAMPLE = {
    86: ["bf16", "fp8", "int4-prepared"],
    89: ["fp8-flashinfer"],
    90: ["bf16", "fp8", "mxfp4-prepared"],
}
PREFILL = "backends/test_edges_tiles.py::test_prefill_has_tiles_of_128_tokens_and_sm103_has_those_of_sm100"
OTHERS = {
    90: [
        "backends/test_emulator.py",
        "backends/test_shared_expert.py::test_a_token_of_a_block_does_not_depend_on_its_batch[bf16-hopper]",
        "training/test_gradients.py::test_gluon_kernels[bf16-0-hopper]",
        "backends/test_edges_tiles.py::test_blackwells_product_of_mxfp4_and_fp8[bf16]",
        *(f"{PREFILL}[{format}]" for format in ("fp8_block", "mxfp4")),
    ],
}
PARENT = """
import subprocess, sys
from support.disguise import disguise
disguise(86)
subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
"""
CHILD = """
import sys
assert "torch" not in sys.modules and "triton" not in sys.modules
import torch, types
h100 = types.SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=1)
vars(torch.cuda).update(_lazy_init=lambda: None, device_count=lambda: 1, _get_device_properties=lambda _: h100)

from support.compile_survey import other_launches
from support.compiler import compile_for, cuobjdump
from turnout.device import gpu_of
gpu = gpu_of(torch.device("cuda", 0))
assert gpu[:4] == ("H100", 86, 132, 101376) and torch.cuda.get_device_capability(0) == (8, 6)
kernel = compile_for(other_launches(gpu)[0], gpu)
assert ".target sm_86" in kernel.asm["ptx"] and "sm_90a" in cuobjdump(kernel, "-sass")
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="it has no use for a GPU")]


def python(*args, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_INT", "PYTEST"))}
    done = subprocess.run(
        [sys.executable, *args], env=environment | variables, cwd=TESTS, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("capability", SAMPLE)
def test_in_the_emulator(capability):
    """Each case runs on the best backend that takes it, with 2, 21 and 130 tokens."""
    tests = list(OTHERS.get(capability, []))
    for case in (case for case in CASES if str(case) in SAMPLE[capability]):
        backend = next(name for name in candidates(GPUS[capability]) if not case.declines(name))
        tests.append(f"api/test_layer.py::test_matches_the_oracle[{backend}-{case}]")
    summary = python("-m", "pytest", "-q", "-p", "no:cacheprovider", f"--as-sm={capability}", *tests).splitlines()[-1]
    assert f"{3 * len(SAMPLE[capability])} subtests passed" in summary and "skipped" not in summary


def test_a_child_process_is_disguised_and_has_a_cache_of_its_own(tmp_path):
    python("-c", PARENT, CHILD, TRITON_CACHE_DIR=str(tmp_path))
    assert [each.name for each in tmp_path.iterdir()] == ["as-sm86"]
