"""Compiles recorded launches for a GPU that is not there, and reads what came out. Needs TRITON_INTERPRET unset."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from turnout.device import Gpu

GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu("A100", 80, 108, 166912),
        Gpu("RTX 3090", 86, 82, 101376),
        Gpu("RTX 4090", 89, 128, 101376),
        Gpu("H100", 90, 132, 232448),
        Gpu("B200", 100, 148, 232448),
        Gpu("RTX 5090", 120, 170, 101376),
    )
}


class Driver(NamedTuple):
    capability: int

    def get_current_device(self):
        return self.capability  # keys Triton's cache of kernels, so it must differ between targets

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_for(launch, gpu):
    triton.runtime.driver.set_active(Driver(gpu.capability))
    return launch.compile()


def cuobjdump(kernel, flag):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin], text=True)


def instructions(kernel):
    """Each instruction's text, by its address."""
    found = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", cuobjdump(kernel, "-sass"), re.MULTILINE)
    return {int(address, 16): text for address, text in found}
