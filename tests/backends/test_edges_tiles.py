"""Every tile that a heuristic can choose is run. Inputs are small, where only a relative error shows a fault."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from typing import get_args

import pytest
import torch

import turnout
from support import hardware
from support.cases import FORMATS, FP16, FP32, FULLEST_CASES, Case, Problem, has_packed_form, plain, routing_of
from support.compiler import B300, GPUS, argument
from support.hardware import GLUON_BACKENDS
from turnout import Routing, reference, testing
from turnout.backends import Layer, Term
from turnout.backends import triton as triton_backend
from turnout.backends.common import replay
from turnout.backends.common.launch import record
from turnout.backends.gluon.operands import Codec
from turnout.backends.gluon.tiled import Crowd
from turnout.backends.gluon.tiled.records import Fusion, Gemm
from turnout.backends.triton import layer as triton_layer
from turnout.backends.triton import tiles, training
from turnout.backends.triton.formats import mxfp4
from turnout.convert.prepare import pack
from turnout.formats.fp8_block import FP8

META, H100 = torch.device("meta"), GPUS[90]
GPU = hardware.GPU or H100
HIGH = {"precision": "high"}


def problem_with(case, counts, device, backend):
    """Each token has one route, and expert e gets counts[e] of them."""
    ids = torch.repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0)), None].int().to(device)
    problem = Problem(replace(case, sizes=(len(counts), *case.sizes[1:])), device, backend, len(ids))
    return problem, Routing(ids, torch.ones_like(ids, dtype=FP32))


def check_combined(problem, routing):
    """Into a strided `out`, so that the kernels are those of several routes a token."""
    out = problem.x.new_empty(problem.x.shape[::-1], dtype=problem.case.dtype).T
    problem.check_applied(problem.apply(routing, out=out), routing)


def layer_of(problem, routing, gpu):
    out, precision = (
        torch.empty_like(problem.x, dtype=problem.case.dtype),
        problem.case.options.get("precision", "fast"),
    )
    return Layer(problem.x, problem.tensors.get("x_scale"), routing, problem.experts, out, gpu, precision)


TRITON_CASES = [
    Case("16-bit", gain=0.02),
    Case("16-bit-odd", sizes=(0, 200, 72), gain=0.02),
    Case("scaled-16-bit", inputs=("x_scale",)),
    Case("scaled-16-bit-odd", sizes=(0, 200, 72), inputs=("x_scale",)),
    Case("fp32", dtype=FP32, sizes=(0, 72, 40), gain=0.02),
    Case("fp8", "fp8_block", sizes=(0, 512, 512), gain=0.02),
    Case("fp8-ungated", "fp8_block", sizes=(0, 512, 512), experts={"layout": "up"}, gain=0.02),
    Case("fp8-32", "fp8_block", sizes=(0, 512, 512), experts={"block": (32, 32)}, gain=0.02),
    *(Case(f"decoded-fp8-{n}", "fp8_block", experts={"block": (n, n)}, options=HIGH, gain=0.02) for n in (16, 32, 128)),
    Case("fp8-by_channel", "fp8_block", sizes=(0, 512, 512), experts={"block": (1, None)}, gain=0.02),
    Case("fp8-528", "fp8_block", sizes=(0, 528, 528), gain=0.02),
    Case("fp8-regular-down", "fp8_block", sizes=(0, 512, 576), gain=0.02),
    Case("decoded-fp8-272", "fp8_block", sizes=(0, 272, 144), options=HIGH, gain=0.02),
    Case("decoded-fp8-ungated", "fp8_block", sizes=(0, 256, 256), experts={"layout": "up"}, options=HIGH, gain=0.02),
    Case("mxfp4", "mxfp4", gain=0.02),
    Case("mxfp4-fp8", "mxfp4", sizes=(0, 512, 512), options={"precision": "fp8"}, gain=0.02),
    Case("mxfp4-input_major", "mxfp4", input_major=True, gain=0.02),
    Case("mxfp4-converted", "mxfp4", FP16, gain=0.5),
    Case("nvfp4", "nvfp4", gain=0.02),
    Case("nvfp4-odd", "nvfp4", sizes=(0, 208, 80), gain=0.02),
    *(Case(f"int4-{n}", "int4", experts={"block": (1, n)}, gain=0.02) for n in (32, 128)),
    *(Case(f"int4-{n}-fp8_x", "int4", experts={"block": (1, n)}, inputs=("x_scale",)) for n in (32, 128)),
]
TRITON_COUNTS = [[9, 0, 1, 2], [33, 0, 1, 2], [65, 0, 1, 2], [129, 0, 1, 2], [1200, 0, 1, 130]]
DEPTHS = {
    "fp32": (32,),
    "unaligned 16-bit": (32,),
    "scaled 16-bit": (32, 128),
    "scaled 4-bit": (32, 128),
    "twice scaled 4-bit": (32, 128),
    "fp8": (64, 128),
    "irregular fp8": (32, 64, 128),
    "decoded fp8": (64, 128),
    "irregular decoded fp8": (16, 32, 64, 128),
}


@pytest.mark.compiled
@pytest.mark.parametrize("case", TRITON_CASES, ids=str)
def test_triton_forward(case, device):
    for counts in TRITON_COUNTS:
        problem, routing = problem_with(case, counts, device, "triton")
        check_combined(problem, routing)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=lambda gpu: gpu.name)
def test_those_are_all_the_triton_forward_tiles(gpu, monkeypatch):
    """A step is cut short by FP8's blocks, and to 32 by rows that are not a multiple of 16."""
    chosen = set()

    def noted(kind, *rest):
        chosen.add((kind, tile := tiles.choose_tile(kind, *rest)))
        return tile

    monkeypatch.setattr(triton_layer, "choose_tile", noted)
    for case, counts in product(TRITON_CASES, TRITON_COUNTS):
        with record():
            triton_backend.forward(layer_of(*problem_with(case, counts, META, "triton"), gpu))
    lacking = {"fp8", "irregular fp8"} if gpu.capability < 89 else set()
    kinds = tiles.KINDS.keys() - lacking - (set() if tiles.has_tcgen05(gpu) else {"e2m1 by fp8"})
    depths = [(kind, depth) for kind in kinds for depth in DEPTHS.get(kind, (128,))]
    assert chosen == {(kind, tile) for kind, depth in depths for tile in tiles._candidates(kind, depth, gpu)}


def launched_gemms(problem, routing, gpu):
    with record() as launches:
        triton_backend.forward(layer_of(problem, routing, gpu))
    return [
        dict(zip(each.kernel.arg_names, each.args, strict=True)) for each in launches if each.name == "grouped_gemm"
    ]


WIDE_CASES = [
    *(Case(format, format, sizes=(0, 256, 256)) for format in FORMATS),
    *(Case(format, format, prepared=True) for format in FORMATS if has_packed_form(format)),
    Case("fp8-high", "fp8_block", sizes=(0, 256, 256), options=HIGH),
    Case("fp8-by_channel", "fp8_block", sizes=(0, 256, 256), experts={"block": (1, None), "layout": "interleaved"}),
    Case("mxfp4-fp8", "mxfp4", options={"precision": "fp8"}),
]


@pytest.mark.parametrize("case", WIDE_CASES, ids=str)
def test_prefill_has_tiles_of_128_tokens_and_sm103_has_those_of_sm100(case, device):
    problem, routing = problem_with(case, [40], META, "triton")
    chosen = {
        capability: [each["TILE"] for each in launched_gemms(problem, routing, gpu)]
        for capability, gpu in (GPUS | {103: B300}).items()
    }
    assert {tile.block_m for each in chosen.values() for tile in each} == {128} and chosen[103] == chosen[100]
    problem, routing = problem_with(case, [40], device, "triton")
    check_combined(problem, routing)


@pytest.mark.compiled
@pytest.mark.skipif(GPU.capability < 89, reason="needs FP8")
@pytest.mark.parametrize("inputs", [(), ("x_scale",)], ids=["bf16", "fp8"])
def test_blackwells_product_of_mxfp4_and_fp8(inputs, device, monkeypatch):
    """Another GPU runs the same source with wider operands. No other test has these sizes, so it has no script yet."""
    monkeypatch.setattr(mxfp4, "has_tcgen05", lambda gpu: True)
    monkeypatch.setattr(triton_layer, "choose_tile", lambda *args: replace(tiles.choose_tile(*args), num_stages=1))
    case = Case("mxfp4", "mxfp4", sizes=(0, 544, 416), inputs=inputs, options={"precision": "fp8"})
    for counts in [9, 0, 1], [130, 0, 40]:
        problem, routing = problem_with(case, counts, device, "triton")
        assert {each["x"].dtype for each in launched_gemms(problem, routing, GPU)} == {torch.float8_e4m3fn}
        check_combined(problem, routing)


GLUON_CASES = [
    *(replace(plain(format, "hopper"), gain=0.02) for format in FORMATS if format != "fp8_block"),
    replace(plain("int4", "hopper"), name="int4-32", experts={"block": (1, 32)}, gain=0.02),
    replace(plain("mxfp4", "hopper"), name="mxfp4-fp8", sizes=(0, 512, 512), options={"precision": "fp8"}, gain=0.02),
    Case("fp8-by_channel", "fp8_block", sizes=(0, 512, 512), experts={"block": (1, None)}, gain=0.02),
    Case("fp8", "fp8_block", sizes=(0, 512, 512), gain=0.02),
    Case("fp8-odd_blocks", "fp8_block", sizes=(0, 384, 512), gain=0.02),
    Case("biased", experts={"layout": "interleaved", "activation": "gpt_oss", "bias": True}),
    Case("biased-high", experts={"bias": True}, options=HIGH),
    Case("partial_turn", sizes=(0, 320, 192), gain=0.02),
    *FULLEST_CASES[:2],
    *(replace(plain(format, "hopper"), name=f"{format}-high", options=HIGH, gain=0.02) for format in FORMATS[:3]),
]
EACH_WIDTH = [1, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 160, 161, 2700]
# Empty experts bring the average down. With many rows, two blocks may share tiles of up to 320.
GLUON_COUNTS = [[*EACH_WIDTH, 192, 193, 256, 257, 320, 321], EACH_WIDTH + [0] * 16, EACH_WIDTH + [0] * 224]
STREAMED_SIZES = [(256, 128), (2880, 576), (4352, 4352)]


@pytest.mark.parametrize("backend", GLUON_BACKENDS)
@pytest.mark.parametrize("counts", GLUON_COUNTS, ids=["many", "some", "few"])
@pytest.mark.parametrize("case", GLUON_CASES, ids=str)
def test_gluon_tiled(case, counts, backend, device):
    problem, routing = problem_with(case, counts, device, backend)
    check_combined(problem, routing)


@pytest.mark.compiled
@pytest.mark.parametrize("format", FORMATS)
def test_the_down_gemm_writes_a_token_with_one_route(format, kernel_backend, device):
    case = replace(plain(format, kernel_backend), experts={"bias": True}, gain=0.02)
    problem, routing = problem_with(case, EACH_WIDTH[:-1], device, kernel_backend)
    ids = routing.expert_ids
    routing = routing_of(ids.index_fill(0, torch.arange(0, len(ids), 7, device=device), -1), device)
    kernels = turnout.explain(problem.x, routing, problem.experts, backend=kernel_backend).kernels
    assert "combine_routes" not in kernels
    problem.check_applied(problem.apply(routing), routing)


@pytest.mark.parametrize("backend", GLUON_BACKENDS)
@pytest.mark.parametrize("sizes", STREAMED_SIZES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_gluon_streamed(format, sizes, backend, device, monkeypatch):
    """A program has fewer warps once there are more than two programs for each multiprocessor.

    With two, a turn may take three blocks of 4-bit weights.
    """
    monkeypatch.setattr("turnout.backends.gluon.paths._streams_faster", lambda *_: True)
    monkeypatch.setattr(replay, "_LIBRARY", replay._Library())
    problem = Problem(replace(plain(format, backend), sizes=(6, *sizes), gain=0.02), device, backend)
    for tokens in (1, 2, 3, 4, 7, 8):
        problem.draw(tokens)
        assert "streamed_down" in turnout.explain(*problem.args, backend=backend).kernels
        problem.check(problem.run())


@pytest.mark.parametrize(
    ("format", "sizes", "top_k", "most"),
    [("mxfp4", (16, 6656, 256), 8, 8), ("dense", (32, 1024, 256), 4, 8), ("mxfp4", (384, 5120, 2304), 6, 1)],
)
def test_thin_layers_are_streamed_for_more_tokens_than_wide_ones(format, sizes, top_k, most):
    hopper = pytest.importorskip("turnout.backends.gluon.hopper", exc_type=ImportError)
    problem, streamed = Problem(replace(plain(format, "hopper"), sizes=sizes, router=turnout.Router(top_k)), META), []
    for tokens in range(1, 11):
        problem.draw(tokens)
        routing = Routing(*(torch.empty(tokens, top_k, dtype=dtype, device=META) for dtype in (torch.int32, FP32)))
        with record() as launches:
            hopper.forward(layer_of(problem, routing, H100))
        streamed += [tokens] * (launches[-1].name == "streamed_down")
    assert streamed == list(range(1, most + 1))


def test_those_are_all_the_ampere_tilings():
    from turnout.backends.gluon import ampere
    from turnout.backends.gluon.ampere.tilings import tiling

    chosen = set()
    for case, counts in product(GLUON_CASES, GLUON_COUNTS):
        with record() as launches:
            ampere.forward(layer_of(*problem_with(case, counts, META, "ampere"), GPUS[86]))
        chosen |= {argument(each, "TILING") for each in launches if "tiled" in each.name}
    codecs = Codec(8), Codec(16, takes_fp8=True, block_scaled=True), Codec(2, lines=2)
    assert chosen == {tiling(*each) for each in product((False, True), codecs, [(256, 256), (256, 320)])}
    assert {width for each in chosen for width in each.block_ms} <= set(EACH_WIDTH)


@pytest.mark.parametrize("backend", GLUON_BACKENDS)
@pytest.mark.parametrize("counts", [[3, 9, 20, 5], [40, 100, 9, 70]], ids=["narrow", "wide"])
def test_fp8_scales_of_any_size_and_sign(counts, backend, device):
    """Ampere keeps its sums in units of the last scale, so it divides by each."""
    weight = testing.random_weight(4, 128, 512, format="fp8_block", device=device)
    factors = torch.tensor([[0, 1, 0, -1], [1, 1e-33, 1, 1e-33], [1e-30, 1e9, -1e8, 0], [0, 0, 0, 0]], device=device)
    weight = replace(weight, scale=weight.scale * factors[:, None])
    x, ends = testing.random_rows(sum(counts), 512, device=device), torch.tensor(counts, device=device).cumsum(0).int()
    actual = turnout.grouped_mm(x, weight, ends=ends, precision="high", backend=backend)
    testing.assert_rows_close(actual, reference.grouped_mm(x, weight, ends=ends), limit=0.005)


def gemm_with(x, out, terms, bias):
    half, fusion = SimpleNamespace(bias=bias), SimpleNamespace(value=Fusion(terms))
    return Gemm(torch.empty(0, dtype=x), 0, None, None, half, half, 0, 0, torch.empty(0, dtype=out), None, fusion)


def test_those_are_all_the_hopper_tilings():
    hopper = pytest.importorskip("turnout.backends.gluon.hopper", exc_type=ImportError)
    chosen = set()
    for case, counts in product(GLUON_CASES, GLUON_COUNTS):
        problem, routing = problem_with(case, counts, META, "hopper")
        with record() as launches:
            hopper.forward(layer_of(problem, routing, H100))
        loop = hopper.formats.LOOPS[problem.experts.down.format]
        chosen |= {(loop, replace(argument(each, "TILING"), codec=None)) for each in launches if "tiled" in each.name}
    gemms = [(gemm_with(*each),) for each in product((torch.bfloat16, FP8), (FP16, FP32), (1, 2), (None, "bias"))]
    arguments = get_args(Crowd), gemms, (Codec(2), Codec(2, lines=5))
    offered = {(loop, loop.tiling(*each)) for loop in hopper.formats.LOOPS.values() for each in product(*arguments)}
    assert chosen == offered
    assert {width for _, tiling in offered for width in tiling.block_ms} <= set(EACH_WIDTH)


SIDES = (1, 16, 24, 32, 48, 64, 72, 128, 160, 192, 768)


def transposed_shapes():
    """The largest of the shapes that get each block, and each depth of a step."""
    found = {}
    for format, dtype in (
        ("dense", torch.bfloat16),
        ("dense", FP32),
        *((each, torch.bfloat16) for each in FORMATS[1:]),
    ):
        for outputs, inputs in product(SIDES, SIDES):
            if not has_packed_form(format) or inputs % 32 == 0:
                weight = testing.random_weight(1, outputs, inputs, format=format, dtype=dtype, device=META)
                block = tiles.dgrad_tile((Term(torch.empty(0, dtype=dtype), weight),), GPU)
                found[format, dtype, block, min(block.block_k, tiles.side_for(outputs))] = outputs, inputs
    return [(format, dtype, *sizes) for (format, dtype, *_), sizes in found.items()]


def outer_shapes():
    shapes = [(dtype, *sizes) for dtype in (torch.bfloat16, FP32) for sizes in product(SIDES, SIDES)]
    narrow_last = [(dtype, height, width) for dtype, height, width in shapes if height >= width or height > 64]
    return list({(each[0], tiles.wgrad_tile(*each[1:], each[0], GPU)): each for each in narrow_last}.values())


def sorted_plan(device):
    ids = torch.repeat_interleave(torch.tensor([700, 0, 3]))[:, None].to(device)
    return ids, turnout.plan(ids, 3, backend="torch")


@pytest.mark.compiled
@pytest.mark.parametrize(("format", "dtype", "outputs", "inputs"), transposed_shapes(), ids=str)
def test_input_gradient(format, dtype, outputs, inputs, device):
    (ids, plan), rows = sorted_plan(device), 0.02 * testing.random_rows(703, outputs, dtype=dtype, device=device)
    weight = testing.random_weight(3, outputs, inputs, format=format, dtype=dtype, device=device)
    expected = reference.grouped_mm(rows, turnout.dequantize(weight, dtype=FP32).mT, ids)
    for each in {weight, pack(weight)}:
        out = torch.empty(703, inputs, device=device)
        training.multiply((Term(rows, each),), plan, out, False, GPU)
        testing.assert_rows_close(out, expected)


@pytest.mark.compiled
@pytest.mark.parametrize(("dtype", "height", "width"), [*outer_shapes(), (torch.bfloat16, 768, 1536)], ids=str)
def test_weight_gradient(dtype, height, width, device):
    (ids, plan), out = sorted_plan(device), torch.empty(3, height, width, device=device)
    left, right = (0.02 * testing.random_rows(703, n, dtype=dtype, device=device, seed=n) for n in (height, width + 1))
    right = right[:, :width].contiguous()
    training.wgrad(left, right, plan, out, GPU)
    expected = torch.stack([left.double().where(ids == expert, 0).T @ right.double() for expert in range(3)])
    testing.assert_rows_close(out.flatten(1), expected.flatten(1), limit=1e-4)


@pytest.mark.parametrize("backend", GLUON_BACKENDS)
def test_a_row_has_the_same_bits_in_tiles_of_any_width(backend, device):
    """With an odd count of FP8 blocks, which Ampere's narrower tiles would take two at a time."""
    weight = testing.random_weight(1, 128, 384, format="fp8_block", device=device)
    x, results = testing.random_rows(64, 384, device=device), []
    for rows in 20, 64:
        ends = torch.tensor([rows], dtype=torch.int32, device=device)
        results.append(turnout.grouped_mm(x, weight, ends=ends, out_dtype=FP32, backend=backend)[:20])
    assert torch.equal(*results)
