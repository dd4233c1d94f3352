"""A shared expert among the Hopper backend's own kernels. Its results need a GPU, or `--as-sm 90`."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

import turnout
from support.cases import DEEPSEEK_V4, FP16, FP32, Case, Problem
from support.compiler import GPUS, argument
from support.hardware import HAS_GPU, HOPPER
from support.pretend import empty_batch, pretend_gpu
from turnout import Activation, Router, Routing, testing
from turnout.dispatch import execute
from turnout.dispatch.calls import result_buffer
from turnout.dryrun.explain import explain_for
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import launches


class Sharing(NamedTuple):
    case: Case
    places: dict[int, str]  # where the Hopper backend runs the shared expert, by token count
    sizes: tuple[int, ...] = (128,)  # of the shared expert


def alike(name, format, odd=192, **options):
    """A shared expert as large as the others, larger, smaller, and of an odd size. The last count has two row tiles."""
    experts = options.pop("experts", {})
    shared = {"format": format, **experts, **options.pop("shared", {})}
    sizes = (4, 512, 256) if "fp8" in name else (4, 320, 128)
    case = Case(name, format, sizes=sizes, experts=experts, shared=shared, prepared=format[-1] == "4", **options)
    return Sharing(case, dict.fromkeys((1, 2, 37, 170), "inside"), (sizes[2], 640, sizes[2] // 2, odd))


def unlike(name, format, shared, places, **options):
    prepared = "4" in format + shared.get("format", "")
    return Sharing(Case(name, format, sizes=(4, 512, 256), shared=shared, prepared=prepared, **options), places, (384,))


GATED = {"inputs": ("shared_scale",)}
V4 = {"activation": Activation(limit=10), "rounding": "deepseek_v4"}
# fmt: off
SHARINGS = {each.case.name: each for each in [
    alike("bf16", "dense", **GATED),
    alike("fp8", "fp8_block", 320, **GATED, placement="range", router=Router(5)),
    alike("mxfp4", "mxfp4", experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}, **GATED),
    alike("nvfp4", "nvfp4", shared={"layout": "pair"}),
    alike("int4", "int4", **GATED),
    alike("fp8-by_tensor-ungated", "fp8_block", 320,
          experts={"block": (None, None), "layout": "up", "activation": "relu2"}),
    alike("fp8-high-fp8_x", "fp8_block", 400, options={"precision": "high"}, inputs=("x_scale", "shared_scale"),
          experts={"layout": "pair"}),
    alike("mxfp4-fp8", "mxfp4", options={"precision": "fp8"}, **GATED),
    alike("fp16-high", "dense", 80, dtype=FP16, options={"precision": "high"}),
    alike("llama4", "dense", 80, router=Router(1, score="sigmoid", renormalize=False),
          experts={"weight_on": "input"}, shared={"weight_on": "output"}),
    unlike("nvfp4-bf16", "nvfp4", {}, {1: "inside", 9: "beside", 170: "beside"}, **GATED),
    unlike("fp8-bf16", "fp8_block", {"bias": True, "weight_on": "intermediate"}, {3: "inside", 170: "beside"}, **GATED),
    unlike("deepseek_v4", "mxfp4", {"format": "fp8_block", **V4}, {1: "beside", 37: "beside"},
           router=DEEPSEEK_V4, experts=V4),
    unlike("bf16-small_blocks", "dense", {"format": "fp8_block", "block": (32, 64)}, {1: "before"}),
]}
# fmt: on


on_hopper = pytest.mark.parametrize("backend", [HOPPER])


def problem_of(name, device, size=None):
    case, _, sizes = SHARINGS[name]
    return Problem(replace(case, shared=case.shared | {"size": size or sizes[-1]}), device, "hopper")


@on_hopper
@pytest.mark.parametrize("name", SHARINGS)
def test_rows_match_the_oracle(name, backend, device):
    for size in SHARINGS[name].sizes:
        problem = problem_of(name, device, size)
        for tokens in (*SHARINGS[name].places, *((4, 8, 65, 3000) if HAS_GPU else ())):
            problem.draw(tokens)
            problem.check(problem.run())


@on_hopper
@pytest.mark.parametrize("name", ["bf16", "fp8", "nvfp4-bf16"])
def test_it_is_added_where_no_route_is_held_here(name, backend, device):
    problem = problem_of(name, device)
    for tokens in (1, 37):
        problem.draw(tokens)
        ids = torch.full((tokens, problem.router.top_k), -1, dtype=torch.int32, device=device)
        routing = Routing(ids, torch.ones_like(ids, dtype=FP32))
        problem.check_applied(problem.apply(routing), routing)


@on_hopper
@pytest.mark.parametrize("name", ["bf16", "fp8", "nvfp4-bf16"])
def test_a_token_of_a_block_does_not_depend_on_its_batch(name, backend, device):
    problem = problem_of(name, device)
    experts, hidden = problem.experts, problem.experts.hidden_size
    weight = testing.random_rows(experts.total_experts + 1, hidden, device=device, seed=1) * hidden**-0.5
    x = testing.random_rows(1500 if HAS_GPU else 170, hidden, device=device)
    x[0], x[-2] = torch.nan, 1e30
    options = {"shared_gate": weight[-1], "batch_invariant": True, "backend": backend, "out_dtype": FP32}
    whole = turnout.moe_block(x, weight[:-1], problem.router, experts, **options)
    for rows in slice(-1, None), slice(1, 41):
        assert torch.equal(turnout.moe_block(x[rows], weight[:-1], problem.router, experts, **options), whole[rows])


@pytest.mark.parametrize("name", SHARINGS)
def test_explain_says_where_it_runs_and_the_launches_agree(name):
    for size in SHARINGS[name].sizes:
        problem = problem_of(name, torch.device("meta"), size)
        for tokens, place in SHARINGS[name].places.items():
            problem.draw(tokens)
            call = describe(turnout.moe, *problem.args, **problem.options)
            alone = call._replace(experts=replace(call.experts, shared=None), shared_scale=None)
            report, plain = explain_for(call, GPUS[90]), explain_for(alone, GPUS[90])
            assert report.shared_place == place and f"{place} the routed experts' kernels" in str(report)
            if place != "before":
                added = [each for each in report.kernels if not each.startswith("quantize")]
                for kernel in (each for each in plain.kernels if not each.startswith("quantize")):
                    added.remove("combine_routes" if kernel == "fill_unrouted_rows" else kernel)  # if K is 1
                assert added == ["hopper_tiled_gemm"] * (place == "beside")


def test_a_launch_skips_its_wait_only_right_behind_the_shared_experts():
    """Any kernel between the two could be overtaken."""
    found = 0
    for name in SHARINGS:
        problem = problem_of(name, torch.device("meta"))
        strided = Routing(*(torch.empty(2, 170, dtype=dtype, device="meta").T for dtype in (torch.int32, FP32)))
        problem.draw(170)
        call = describe(turnout.apply_experts, problem.x, strided, problem.experts, **problem.options)
        started = launches(call, GPUS[90], 170)
        for before, launch in pairwise(started):
            if launch.name == "hopper_tiled_gemm" and argument(launch, "BESIDE"):
                assert before.name == launch.name and argument(before, "experts") == 1
                found += 1
    assert found == 3


@pytest.mark.parametrize("name", ["fp8", "mxfp4-fp8", "fp16-high", "fp8-bf16", "deepseek_v4"])
def test_scripts_stay_within_the_stated_scratch(name, unpoisoned):
    problem = problem_of(name, torch.device("cpu"))
    with pretend_gpu() as (library, started):
        for tokens in (1, 3, 20, 37, 2050, 2051):
            written, (args, options) = library.count, empty_batch(problem, tokens)
            turnout.moe(*args, **options)
            call = describe(turnout.moe, *args, **options)
            bound = execute.scratch_bytes(call, execute.routed_layer(call, result_buffer(call), GPUS[90]))
            assert started.scratch[1] - started.scratch[0] <= bound
    assert library.count == written
