"""Compiles the GEMMs of two prefills for SM100 and SM103, prints a line for each, and exits with 1 on a fault."""

import sys

import torch

import turnout
from support.cases import Case, Problem
from support.compile_survey import DEEPSEEK_V3
from support.compiler import B300, GPUS, compile_for, faults, stack_bytes
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import launches

TOKENS = 16384
FLASHINFER = Case(
    "flashinfer",
    "fp8_block",
    sizes=(32, 7168, 2048),
    router=DEEPSEEK_V3,
    experts={"layout": "up_gate"},
    inputs=("x_scale", "choice_bias"),
)
MXFP4_BY_FP8 = Case("mxfp4-fp8", "mxfp4", sizes=(256, 4096, 2048), options={"precision": "fp8"})


def inspect(case, launch, gpu):
    """The disassembler that comes with Triton does not know SM103."""
    kernel, found = compile_for(launch, gpu), [] if gpu is B300 else faults(launch, gpu)
    if "tcgen05.mma" not in kernel.asm["ptx"] or "mma.sync" in kernel.asm["ptx"]:
        found.append("does not multiply with tcgen05")
    if case is FLASHINFER and stack_bytes(kernel):
        found.append("spills")
    if case is MXFP4_BY_FP8 and "block_scale" not in kernel.asm["ptx"]:
        found.append("does not leave the scales to the tensor cores")
    return found


def main():
    failed = False
    for case in FLASHINFER, MXFP4_BY_FP8:
        problem = Problem(case, torch.device("meta"))
        call = describe(turnout.moe, *problem.args, **problem.options)
        for gpu in GPUS[100], B300:
            for launch in (each for each in launches(call, gpu, TOKENS) if each.name == "grouped_gemm"):
                failed |= bool(found := inspect(case, launch, gpu))
                print(f"{'FAULT ' + '; '.join(found) if found else 'ok'}: {case} on the {gpu.name}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
