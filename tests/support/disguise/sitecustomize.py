"""Makes a Hopper GPU pass for the one in TURNOUT_AS_SM, in every process that has this folder on its PYTHONPATH.

PyTorch reports the other GPU, so Turnout chooses its kernels and Triton writes its PTX, which is then assembled for
SM90. Each module is changed as it is imported, since some processes must not import it at all.
"""

import os
import re
import sys
from importlib.machinery import PathFinder

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376}


def disguise_device(cuda):
    capability, describe = int(os.environ["TURNOUT_AS_SM"]), cuda.get_device_properties
    claims = {"major": capability // 10, "minor": capability % 10}
    claims["shared_memory_per_block_optin"] = SHARED_BYTES[capability]

    class Disguised:
        def __init__(self, device=None):
            vars(self).update(claims, hopper=describe(device))

        def __getattr__(self, name):
            return getattr(self.hopper, name)

    cuda.get_device_properties = Disguised


def assemble_for_hopper(compiler):
    assemble = compiler.CUDABackend.make_cubin

    def make_cubin(backend, ptx, metadata, options, capability):
        return assemble(backend, re.sub(r"(?m)^\.target .*", ".target sm_90a", ptx), metadata, options, 90)

    compiler.CUDABackend.make_cubin = make_cubin


CHANGES = {"torch.cuda": disguise_device, "triton.backends.nvidia.compiler": assemble_for_hopper}


class AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in CHANGES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), CHANGES[name](module))
        return spec


sys.meta_path.insert(0, AfterImport)
for name in CHANGES.keys() & sys.modules.keys():
    CHANGES[name](sys.modules[name])
