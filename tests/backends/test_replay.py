"""Scripts stand in for a backend's Python on a GPU, so they must launch exactly what it would."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import turnout
from support.cases import CASES, Case, Problem
from support.compiler import GPUS
from support.gradients import KERNEL_CASES, Training
from support.pretend import empty_batch, pretend_gpu
from turnout.backends.common import replay
from turnout.backends.common.launch import record
from turnout.backends.common.symbolic import Symbol, SymbolicTensor
from turnout.compat.triton_kernels.kernels import tabulate
from turnout.compat.triton_kernels.records import Request
from turnout.compat.vllm.kernels import align
from turnout.dispatch import execute
from turnout.dispatch.calls import result_buffer
from turnout.dispatch.execute import routed_layer
from turnout.dispatch.selection import backend, refusal
from turnout.dryrun.meta import describe, resized

CPU, META = torch.device("cpu"), torch.device("meta")
# Most counts follow another that one script serves, on both sides of every change of kernel.
COUNTS = (700, 1500, 2, 3, 4, 1, 7, 5, 16, 9, 24, 32, 33, 64, 50, 100, 128, 129, 256, 300, 1025, 1024, 4100, 8192, 9001)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.__name__:
            self.seen.add(operation.__name__)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_backends_only_allocate_view_and_launch(name):
    """Any other operation would run on the stand-ins alone, and be missing from the script."""
    ran = 0
    for case in CASES:
        problem = Problem(case, META, name)
        ids = torch.empty(len(problem.x), 8, dtype=torch.int64, device=META)[:, :3]
        routing, x_scale = turnout.Routing(ids, ids.float().T.contiguous().T), problem.tensors.get("x_scale")
        given = describe(turnout.apply_experts, problem.x, routing, problem.experts, x_scale=x_scale)
        for call in (describe(turnout.moe, *problem.args, **problem.options), given):
            for sized in (resized(call, 1), resized(call, 1000)):
                layer = routed_layer(sized, result_buffer(sized), GPUS[90])
                if refusal(name, layer) is None:
                    with record() as launches, Operations() as operations:
                        backend(name).forward(layer)
                    assert launches and not operations.seen, case
                    ran += 1
    assert ran > len(CASES)


def leaves(values):
    for value in values:
        if isinstance(value, tuple):
            yield from leaves(value)
        else:
            yield value.base if hasattr(value, "block_shape") else value


def assert_replays(function, args, started, run=replay.replay):
    """The script starts the same variants with the same numbers, and gives each buffer a place of its own."""
    started.clear()
    result = run(function, *args)
    with record() as launches, Operations() as operations:
        expected = function(*args)
    assert not operations.seen, function
    assert [each[:2] for each in started] == [(launch.variant(90), launch.programs) for launch in launches]
    given, results, wanted = [], [], []
    for values, tensors in (args, given), ([result], results), ([expected], wanted):
        replay.flatten(values, [], None, tensors)
    assert [(each.shape, each.stride(), each.dtype) for each in results] == [
        (each.shape, each.stride(), each.dtype) for each in wanted
    ]
    starts = {
        old.untyped_storage(): new.untyped_storage().data_ptr()
        for old, new in zip(given + wanted, given + results, strict=True)
    }
    known = set(starts)
    for (*_, actual), launch in zip(started, launches, strict=True):
        for got, value in zip(leaves(actual), leaves(launch.args), strict=True):
            assert not isinstance(got, Symbol | SymbolicTensor)
            if isinstance(value, torch.Tensor):
                start = got - value.storage_offset() * value.itemsize
                assert starts.setdefault(value.untyped_storage(), start) == start
            else:
                assert got == value
    scratch = sorted((start, start + each.nbytes()) for each, start in starts.items() if each not in known)
    assert all(before[1] <= after[0] and (after[0] - before[0]) % 256 == 0 for before, after in pairwise(scratch))
    assert not scratch or started.scratch == (scratch[0][0], pytest.approx(scratch[-1][1] + 128, abs=128, rel=0))
    return result, scratch[-1][1] - scratch[0][0] if scratch else 0


@pytest.mark.parametrize("name", ["triton", "hopper", "ampere"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_few_scripts_serve_every_token_count(case, name, unpoisoned):
    problem, gpu = Problem(case, CPU, None if case.declines(name) else name), GPUS[89 if name == "ampere" else 90]
    with pretend_gpu(gpu) as (_, started):
        for tokens in COUNTS[:: 1 if case.sizes[1] <= 256 else 3]:
            args, options = empty_batch(problem, tokens)
            call = describe(turnout.moe, *args, **options)
            _, scratch = assert_replays(execute.layer, (call, gpu), started, run_publicly(args, options))
            assert scratch <= execute.scratch_bytes(call, routed_layer(call, result_buffer(call), gpu))


def run_publicly(args, options):
    return lambda *_: turnout.moe(*args, **options)


@pytest.mark.parametrize("name", ["bf16", "fp8-flashinfer", "bf16-llama4"])
def test_the_number_of_scripts_does_not_grow_with_the_counts(name, unpoisoned):
    problem = Problem(next(case for case in CASES if str(case) == name), CPU)
    with pretend_gpu() as (library, _):
        for tokens in (*range(1, 600), *range(600, 20000, 97)):
            args, options = empty_batch(problem, tokens)
            turnout.moe(*args, **options)
    assert library.count <= (32 if name == "fp8-flashinfer" else 20)


@pytest.mark.parametrize(("name", "rank"), [*KERNEL_CASES, ("mxfp4-prepared", 16), ("bf16", 80)])
def test_scripts_serve_training_at_every_token_count(name, rank, unpoisoned, monkeypatch):
    problem = Training(next(case for case in CASES if str(case) == name), CPU, "hopper", rank=rank)
    problem.backend = "triton" if problem.case.declines("hopper") else "hopper"

    def checked(function, *args):
        if replay.is_recording():
            return function(*args)
        return assert_replays(function, args, started)[0]

    monkeypatch.setattr(backend("triton"), "replay", checked)
    with pretend_gpu() as (library, started):
        for tokens in (1100, 7, 40, 1312, 1501):
            written, (args, options) = library.count, empty_batch(problem, tokens)
            out = turnout.moe(
                args[0].requires_grad_(args[0].itemsize > 1), args[1].requires_grad_(), *args[2:], **options
            )
            out.backward(torch.empty_like(out))
    assert library.count == written > 0


def test_scripts_serve_sorted_rows_and_the_drop_ins_at_every_count(unpoisoned):
    weight, ends = torch.empty(16, 256, 128, dtype=torch.bfloat16), torch.empty(16, dtype=torch.int32)
    with pretend_gpu() as (library, started):
        for tokens in (*COUNTS, *range(9100, 9140)):
            written = library.count if tokens <= 9116 else written  # noqa: F821
            x, ids = weight.new_empty(tokens, 128), ends.new_empty(tokens, 4)
            for options in {"ends": ends, "route_weights": x.new_empty(tokens)}, {"routes": ids}:
                call = describe(turnout.grouped_mm, x, weight, **options)
                run = lambda *_: turnout.grouped_mm(x, weight, **options)  # noqa: B023, E731
                assert_replays(execute.grouped_mm, (call, GPUS[90]), started, run)
            assert_replays(align, (ids, 64, 16, True, None, None, GPUS[90]), started)
            assert_replays(tabulate, (x, Request(4, True, None, 128, None), GPUS[90]), started)
    assert library.count == written


def test_a_script_is_no_way_around_the_checks(unpoisoned):
    problem = Problem(Case("bf16"), CPU, tokens=300)
    x, logits, router, experts = problem.args
    with pretend_gpu():
        turnout.moe(x, logits, router, experts, out=torch.empty_like(x), batch_invariant=True)
        turnout.moe(*problem.args, batch_invariant=True)
        for args, options, error in [
            ((x, logits[:299], router, experts), {}, r"logits: expected shape \[300, 6\], got \[299, 6\]"),
            ((x, logits.to(META), router, experts), {}, "logits: expected device cpu"),
            ((x, logits.numpy(), router, experts), {}, "logits: expected a tensor"),
            ((x, logits, router, torch.nn.Identity()), {}, "experts: expected an Experts"),
            ((x, logits, replace(router, top_k=7), experts), {}, "router.top_k: expected at most"),
            (problem.args, {"batch_invariant": 1}, "batch_invariant: expected a bool"),
            (problem.args, {"out": x}, "out: expected memory of its own"),
            (problem.args, {"out": torch.empty_like(x)[:299]}, "out: expected shape"),
        ]:
            with pytest.raises((TypeError, ValueError), match=error):
                turnout.moe(*args, **{"batch_invariant": True} | options)
        assert turnout.moe(x.requires_grad_(), logits, router, experts, batch_invariant=True).requires_grad


@pytest.mark.gpu
def test_one_script_serves_other_tensors_of_the_same_shapes(device, kernel_backend):
    problem = Problem(CASES[0], device, kernel_backend)
    problem.run()
    written = replay._LIBRARY.count
    problem.original = problem.experts = turnout.Experts(-problem.experts.gate_up.data, problem.experts.down.data * 2)
    problem.x = problem.x.flip(0)
    problem.check(problem.run())
    assert replay._LIBRARY.count == written


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_alignment_and_strides_get_scripts_of_their_own(device, kernel_backend, tokens):
    problem = Problem(CASES[0], device, kernel_backend, tokens)
    x = problem.x
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for problem.x in (x, shifted, x.T.contiguous().T):
        problem.check(problem.run())


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 256])
def test_freed_weights_are_refused_before_a_kernel_reads_them(device, kernel_backend, offset):
    """FSDP frees a parameter's storage, and leaves its views."""
    problem = Problem(CASES[0], device, kernel_backend)
    down = problem.experts.down.data
    flat = down.new_zeros(offset + down.numel())
    freed = turnout.Experts(problem.experts.gate_up, flat[offset:].view_as(down))
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"of shape \[6, 256, 128\] has no memory"):
        turnout.moe(*problem.args[:3], freed, backend=kernel_backend)
    problem.check(problem.run())


@pytest.mark.parametrize("top_k", [1, 2, 8])
@pytest.mark.parametrize(("precision", "terms", "part_bytes"), [("fast", 1, 2), ("high", 2, 4)])
def test_hopper_scratch_is_little_more_than_the_rows_of_the_routes(top_k, precision, terms, part_bytes):
    tokens, hidden, intermediate = 4096, 2048, 768
    case = Case("fp8", "fp8_block", sizes=(16, hidden, intermediate), router=turnout.Router(top_k))
    problem = Problem(case, META, "hopper", tokens)
    call = describe(turnout.moe, *problem.args, precision=precision)
    layer, given = routed_layer(call, result_buffer(call), GPUS[90]), []
    replay.flatten([layer], [], None, given)
    with record() as launches:
        backend("hopper").forward(layer)
    used = {each.untyped_storage() for launch in launches for each in leaves(launch.args) if torch.is_tensor(each)}
    scratch = sum(storage.nbytes() for storage in used - {tensor.untyped_storage() for tensor in given})
    wide_bytes = terms if top_k == 1 else part_bytes  # a lone route has no output row, which leaves the codes of x
    rows = tokens * top_k * (terms * intermediate + wide_bytes * hidden)
    assert rows <= scratch <= backend("hopper").scratch_bytes(layer) <= 1.25 * rows
