"""Compiles the kernels of training steps for one GPU, prints a line for each, and exits with 1 on a fault.

python -m support.compile_gradients CAPABILITY [TURN TURNS]

With TURNS, only one case in that many is compiled.
"""

import sys

from support.cases import CASES
from support.compile_survey import META, argument, enlarged
from support.compiler import GPUS, faults
from support.gradients import KERNEL_CASES, Training

KERNELS = (
    "dgrad_gemm",
    "wgrad_gemm",
    "activate_routes",
    "add_row_shares",
    "route_backward",
    "split_values",
    "hopper_wgrad_gemm",
)
ON_HOPPER = [
    ("bf16", 0),
    ("fp8", 16),
    ("mxfp4-prepared", 16),
    ("mxfp4-input_major-704", 0),
    ("mxfp4-prepared", 0),
    ("bf16-gpt_oss-2880", 0),
]


def step_launches(case, rank, gpu, tokens):
    forward, backward, _ = Training(case, META, tokens=tokens, rank=rank).dry_step(gpu)
    found = [launch for launch in forward + backward if launch.name in KERNELS or is_for_training(launch)]
    return {launch.variant(gpu.capability): launch for launch in found}


def is_for_training(launch):
    """The GEMMs' other variants are those of inference."""
    if launch.name == "hopper_tiled_gemm":
        first = argument(launch, "gemms")[0]
        return argument(launch, "TILING").input_major or first.lora or first.kept is not None
    return launch.name == "grouped_gemm" and argument(launch, "kept") is not None


def main(capability, turn=0, turns=1):
    gpu, cases, seen, failed = GPUS[int(capability)], {str(case): case for case in CASES}, set(), False
    for name, rank in KERNEL_CASES[int(turn) :: int(turns)] + ON_HOPPER * (gpu.capability == 90):
        launches = step_launches(enlarged(cases[name]), rank, gpu, 4096)
        assert launches.keys() == step_launches(enlarged(cases[name]), rank, gpu, 1001).keys(), "T is compiled in"
        for launch in (launch for key, launch in launches.items() if key not in seen):
            found = faults(launch, gpu)
            failed |= bool(found)
            print(f"{'FAULT ' + '; '.join(found) if found else 'ok'}: {name}, {launch.name}")
        seen |= launches.keys()
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
