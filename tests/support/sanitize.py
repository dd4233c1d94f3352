"""Runs this GPU's kernels under compute-sanitizer, and exits with 1 if that reports anything or a kernel did not run.

Run the GPU tests first: they leave most of these kernels in Triton's cache. With racecheck, look at where the reports
point: set TRITON_DISABLE_LINE_INFO=0 for both runs.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import triton

import turnout
from support.cases import CASES, FORMATS, Problem
from support.disguise import disguise
from support.gradients import KERNEL_CASES, Training
from support.hardware import GPU
from turnout import testing
from turnout.compat import triton_kernels, vllm
from turnout.convert.prepare import pack
from turnout.convert.quantization import quantize_into
from turnout.dispatch.selection import GLUON, candidates

DEVICE = torch.device("cuda", 0)
TOKENS = 1, 3, 45, 900  # both Hopper paths, narrow and wide tiles, and both sorts


def kernel_names(gpu):
    root, absent = Path(turnout.__file__).parent, set(GLUON) - set(candidates(gpu))
    paths = [path for path in root.rglob("*.py") if absent.isdisjoint(path.relative_to(root).parts)]
    sources = "".join(path.read_text(encoding="utf-8") for path in paths)
    return set(re.findall(r"(?<!def )\blaunch\(\s*(\w+),", sources))


def layer(case, backend):
    problem = Problem(case, DEVICE, backend)
    for tokens in TOKENS:
        problem.draw(tokens)
        problem.run()


def block():
    """The router is wide enough for its product to be summed in shares."""
    shared = testing.random_experts(1, 2048, 128, device=DEVICE)
    experts = testing.random_experts(8, 2048, 64, shared=shared, device=DEVICE)
    router_weight, gate = testing.random_rows(9, 2048, device=DEVICE).div(45).split(8)
    for tokens in TOKENS:
        x = testing.random_rows(tokens, 2048, device=DEVICE)
        turnout.moe_block(x, router_weight, turnout.Router(2), experts, shared_gate=gate[0])
        turnout.router_logits(x, router_weight)


def step(case, rank):
    Training(case, DEVICE, tokens=150, rank=rank).step()


def product(format, backend):
    weight = testing.random_weight(5, 192, 320, format=format, device=DEVICE)
    for tokens in (1, 700):
        x, ids = testing.random_rows(tokens, 321, device=DEVICE)[:, 1:], torch.randint(-1, 6, (tokens, 3)).to(DEVICE)
        turnout.grouped_mm(x, pack(weight) if backend in GLUON else weight, ids, backend=backend)


def odd_scales():
    """The scales end in the middle of a word."""
    weight = testing.random_weight(3, 7, 160, format="mxfp4", device=DEVICE)
    x = testing.random_rows(3, 160, device=DEVICE).requires_grad_()
    turnout.grouped_mm(x, weight, torch.arange(3, device=DEVICE)[:, None]).sum().backward()
    turnout.dequantize(weight)


def update():
    experts = pack(testing.random_experts(2, 64, 128, format="mxfp4", layout="interleaved", device=DEVICE))
    quantize_into(experts.gate_up, testing.random_weight(2, 256, 64, device=DEVICE).data)


def drop_ins():
    for tokens in (1, 37, 3000):
        logits = testing.random_rows(tokens, 72, device=DEVICE)
        triton_kernels.routing(logits, 6)
        vllm.moe_align_block_size(turnout.route(logits, turnout.Router(6)).expert_ids, 64, 72)


def workloads():
    backends, named = candidates(GPU), {str(case): case for case in CASES}
    found = {"block": block, "drop-ins": drop_ins, "odd scales": odd_scales, "update": update}
    for backend in backends:
        found |= {f"{backend} {case}": partial(layer, case, backend) for case in CASES if not case.declines(backend)}
        found |= {f"{backend} product {format}": partial(product, format, backend) for format in FORMATS}
    steps = KERNEL_CASES + [("bf16", 0), ("mxfp4-prepared", 16), ("int4-prepared", 16)] * (backends[0] in GLUON)
    return found | {f"step {name} rank {rank}": partial(step, named[name], rank) for name, rank in steps}


def run_share(share, shares, wanted):
    # A replayed call has one scratch buffer, which would hide a write from one of its parts into the next.
    import_module("turnout.backends.common.replay").is_recording = lambda: True
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: print("launched", launch.get()["name"]))
    chosen = [run for name, run in workloads().items() if not wanted or any(re.search(each, name) for each in wanted)]
    for run in chosen[share::shares]:
        run()
    torch.cuda.synchronize()


def run_all(args):
    kernels = kernel_names(GPU._replace(capability=args.as_sm or GPU.capability))
    if args.as_sm:
        disguise(args.as_sm)
    options = ["--padding=256"] if args.tool == "memcheck" else ["--print-limit=0"]
    options += [f"--kernel-name=kns={name}" for name in kernels]
    sanitizer = ["compute-sanitizer", f"--tool={args.tool}", "--error-exitcode=1", "--show-backtrace=no", *options]
    os.environ |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1", "TURNOUT_BACKGROUND": "0"}
    folder, running = Path(tempfile.mkdtemp(prefix=f"{args.tool}-")), {}
    for share in range(args.processes):
        with (folder / f"{share}.log").open("w") as log:
            command = [*sanitizer, sys.executable, "-u", "-m", __spec__.name, *sys.argv[1:], f"--share={share}"]
            running[log.name] = subprocess.Popen(command, stdout=log, stderr=log)
    failed = [log for log, process in running.items() if process.wait()]
    lines = [line for log in running for line in Path(log).read_text().splitlines()]
    launched = [line.removeprefix("launched ") for line in lines if line.startswith("launched ")]
    missing = set() if args.only else kernels - set(launched)
    reported = (re.search(r"(\w+)\+0x\w+ in (\S+)", line) for line in lines)
    for (kernel, place), count in sorted(Counter(match.groups() for match in reported if match).items()):
        print(f"{count:>6} reports name {kernel}, {place}")
    print(*(line for line in lines if "SUMMARY" in line), sep="\n")
    print(f"{len(launched)} launches of {len(set(launched))} kernels; not run: {sorted(missing)}; see {failed}")
    sys.exit(bool(failed or missing or not launched))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["memcheck", "racecheck"])
    parser.add_argument("--only", nargs="+", metavar="PATTERN", help="of the names in `workloads`")
    parser.add_argument("--as-sm", type=int, choices=[80, 86, 89], help="on a Hopper GPU, that GPU's kernels")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.share is None:
        run_all(args)
    else:
        run_share(args.share, args.processes, args.only)


if __name__ == "__main__":
    main()
