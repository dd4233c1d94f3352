"""Runs Turnout's kernels on CPU tensors, by compiling them for a GPU and emulating their PTX. Unset TRITON_INTERPRET.

    with emulated(86):  # or 80, 89, 90, 120
        problem = Problem(CASES[0], torch.device("cpu"), "triton", tokens=21)
        problem.check(problem.run())

Inside, the CPU passes for that GPU, and whatever goes through `launch` is emulated. `pytest --as-sm 86` runs the tests
so. These raise a `Fault`:

- an access that is misaligned, or outside shared memory or the storage of every argument;
- a race between warps on shared memory, or with a cp.async, a TMA copy or a wgmma that has not been waited for;
- a store over an mbarrier;
- a deadlock, and more shared memory than the GPU has.

Registers, shared memory and `torch.empty` start as NaN. An instruction that is not known raises by name. With
TRITON_DISABLE_LINE_INFO=0 an error names its line of Python. With `races=False` an early read only gets NaN.

It does not see races within a warp or on global memory, a missing fence, or kernels that overlap. Sums and approximate
functions are a little more exact than a GPU's.
"""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton

from support.compiler import GPUS
from turnout import device
from turnout.backends.common import replay
from turnout.backends.common.launch import Launch
from turnout.dryrun.worker import AbsentGpu

from .memory import Fault
from .running import run_inline, run_kernel

_real_gpu_of, _gpus = device.gpu_of, []


def _gpu_of(device):
    """A module that is first imported meanwhile keeps this function."""
    return _gpus[-1] if _gpus and device.type == "cpu" else _real_gpu_of(device)


@contextmanager
def emulated(capability, multiprocessors=3, races=True):
    """Gives the GPU. No launch scripts are written, so that each buffer has bounds of its own."""
    gpu = GPUS[capability]._replace(multiprocessors=multiprocessors)

    def run(launch):
        run_kernel(launch.compile(), launch.programs, launch.args, gpu, races)

    for name, module in list(sys.modules.items()):
        if (
            name.startswith(("turnout", "support"))
            and module is not replay
            and vars(module).get("gpu_of") is _real_gpu_of
        ):
            module.gpu_of = _gpu_of
    was_poisoning = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    _gpus.append(gpu)
    try:
        with patch.object(Launch, "run", run), patch.object(triton.runtime.driver, "_active", AbsentGpu(capability)):
            yield gpu
    finally:
        _gpus.pop()
        torch.use_deterministic_algorithms(was_poisoning, warn_only=True)
