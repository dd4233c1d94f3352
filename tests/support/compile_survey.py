"""Compiles the kernels that the test cases launch on one GPU, prints a line for each, and exits with 1 on a fault.

    python -m support.compile_survey CAPABILITY BACKEND [TURN TURNS]

With TURNS, only one case in that many has all its variants compiled. The Triton backend then also gets one variant of
every kernel, format and tile that those cases leave out.
"""

import sys
import time
from dataclasses import replace
from itertools import cycle

import torch

import turnout
from support.cases import CASES, FORMATS, FP16, FP32, GPU_CASES, Case, Problem
from support.compiler import GPUS, argument, compile_for, faults, stores_to_shared
from turnout import Router, testing
from turnout.backends.common.launch import record
from turnout.backends.triton import dequantize, quantize_into
from turnout.compat.triton_kernels.kernels import tabulate
from turnout.compat.triton_kernels.records import Request
from turnout.compat.vllm.kernels import align
from turnout.convert.prepare import pack
from turnout.dispatch.calls import result_buffer
from turnout.dispatch.execute import routed_layer
from turnout.dispatch.selection import GLUON, refusal
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import distinct_launches, launches

META = torch.device("meta")
MAX_TOKENS = 16384
DEEPSEEK_V3 = Router(8, score="sigmoid", scale=2.5, num_groups=8, top_groups=4)
MODELS = [
    Case("deepseek_v3", "fp8_block", sizes=(256, 7168, 2048), router=DEEPSEEK_V3, inputs=("x_scale", "choice_bias")),
    *GPU_CASES,
]


def enlarged(case):
    """Sizes of a real model, as oddly aligned as the case's own."""
    experts, hidden, intermediate = case.sizes
    return replace(case, sizes=(experts, hidden + 2048, intermediate + 2048))


def layer_calls(backend, gpu):
    for case in [*map(enlarged, CASES), *MODELS]:
        problem = Problem(case, META, backend)
        call = describe(turnout.moe, *problem.args, **problem.options)
        if refusal(backend, routed_layer(call, result_buffer(call), gpu)) is None:
            yield str(case), call


def matmul_calls(backend):
    """Each format with one of the three ways to say which rows are whose."""
    ids, ends = (torch.empty(shape, dtype=torch.int32, device=META) for shape in ((16, 8), 128))
    ways = (
        (16, torch.bfloat16, {"routes": ids}),
        (128, FP16, {"routes": ids, "route_weights": ids.float(), "precision": "high", "out_dtype": FP32}),
        (128, torch.bfloat16, {"ends": ends}),
    )
    for format, (rows, dtype, options) in zip(FORMATS, cycle(ways)):
        weight = testing.random_weight(128, 1536, 2048, format=format, dtype=dtype, device=META)
        x = testing.random_rows(rows, 2048, dtype=dtype, device=META)
        weight = pack(weight) if backend in GLUON else weight
        yield f"grouped_mm-{format}", describe(turnout.grouped_mm, x, weight, backend=backend, **options)


def sorted_calls(backend):
    """The down GEMM writes the result itself."""
    x, ends = testing.random_rows(128, 2048, device=META), torch.empty(16, dtype=torch.int32, device=META)
    for format in FORMATS:
        experts = testing.random_experts(16, 2048, 768, format=format, device=META)
        experts = pack(experts) if backend in GLUON else experts
        yield f"sorted-{format}", describe(turnout.grouped_experts, x, experts, ends=ends, backend=backend)


def router_launches(gpu):
    """Every tile of the router's product, and what adds its shares."""
    experts = testing.random_experts(
        256, 7168, 256, device=META, shared=testing.random_experts(1, 7168, 256, device=META)
    )
    for dtypes in (torch.bfloat16, torch.bfloat16), (torch.bfloat16, FP32), (FP32, FP32):
        x, weight = (testing.random_rows(256, 7168, dtype=dtype, device=META) for dtype in dtypes)
        options = {"router_input": x, "router_bias": weight[:, 0], "shared_gate": weight[0], "backend": "triton"}
        block = describe(turnout.moe_block, x.bfloat16(), weight, DEEPSEEK_V3, experts, **options)
        found = [each for tokens in (1, 64, 512, MAX_TOKENS) for each in launches(block, gpu, tokens)]
        yield from (each for each in found if each.name in ("multiply_router", "choose_experts"))
    yield from launches(describe(turnout.router_logits, x, weight), gpu, 1)


def other_launches(gpu):
    weight = testing.random_weight(32, 5760, 2880, format="mxfp4", device=META)
    with record() as found:
        dequantize(weight, torch.empty(weight.shape, dtype=torch.bfloat16, device=META))
        quantize_into(pack(weight), torch.empty(weight.shape, dtype=torch.bfloat16, device=META))
        for tokens in (1, MAX_TOKENS):
            tabulate(testing.random_rows(tokens, 128, device=META), Request(4, False, None, 128, tokens), gpu)
            ids = torch.empty(tokens, 8, dtype=torch.int32, device=META)
            align(ids, 64, 256, False, None, None, gpu)
    return found


def family(launch):
    if launch.name != "grouped_gemm":
        return launch.name
    return (
        argument(launch, "LOAD").fn.__module__.rpartition(".")[2],
        argument(launch, "x").dtype,
        argument(launch, "TILE"),
    )


def select(gpu, backend, turn, turns):
    """The launches to compile, each with the name of a case that makes it."""
    calls = [*layer_calls(backend, gpu), *matmul_calls(backend), *sorted_calls(backend)]
    chosen = [
        (name, each) for name, call in calls[turn::turns] for each in distinct_launches(call, gpu, MAX_TOKENS).values()
    ]
    if backend in GLUON:
        return [(name, each) for name, each in chosen if ".gluon." in each.kernel.fn.__module__]
    rest = [(name, each) for name, call in calls for power in range(15) for each in launches(call, gpu, 2**power)]
    rest += [("other", each) for each in other_launches(gpu)]
    chosen += [("router", each) for each in router_launches(gpu)]
    covered = {family(each) for _, each in chosen}
    return chosen + list({family(each): (name, each) for name, each in rest if family(each) not in covered}.values())


def inspect(launch, gpu):
    found = faults(launch, gpu)
    decodes_mxfp4 = family(launch)[:2] == ("mxfp4", torch.bfloat16) and not argument(launch, "TILE").decode_once
    if decodes_mxfp4 and gpu.capability != 100 and stores_to_shared(launch, gpu):  # SM100 has no operands in registers
        found.append("passes decoded weights through shared memory")
    if launch.name == "hopper_tiled_gemm":
        ptx = compile_for(launch, gpu).asm["ptx"]
        if "L2::cache_hint" not in ptx:
            found.append("loads weights with no eviction policy")
        if ptx.count("multicast") != (argument(launch, "TILING").blocks - 1) * ptx.count("cp.async.bulk"):
            found.append("does not send a pair's every load, and no other, to both blocks")
        if any(f"m64n{width}k" not in ptx for width in {96, 160}.intersection(argument(launch, "TILING").block_ms)):
            found.append("multiplies a tile in pieces")
    return found


def main(capability, backend, turn=0, turns=1):
    gpu, failed = GPUS[int(capability)], False
    chosen = select(gpu, backend, int(turn), int(turns))
    for name, launch in chosen:
        began = time.perf_counter()
        found = inspect(launch, gpu)
        failed |= bool(found)
        verdict = "FAULT " + "; ".join(found) if found else "ok"
        print(f"{verdict}: {name}, {family(launch)}, {time.perf_counter() - began:.1f} s", flush=True)
    sys.exit(failed or not chosen)


if __name__ == "__main__":
    main(*sys.argv[1:])
