"""Scripts stand in for a backend's Python on a GPU, so they must launch exactly what it would."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import turnout
from support.cases import CASES, Case, Problem
from support.compiler import GPUS
from support.gradients import Training
from turnout.backends.common.launch import Launch, is_recording, record
from turnout.dispatch.calls import result_buffer
from turnout.dispatch.execute import routed_layer
from turnout.dispatch.selection import backend, refusal
from turnout.dryrun.meta import describe, resized

META = torch.device("meta")
scripts = import_module("turnout.backends.common.replay")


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


@pytest.mark.parametrize("rank", [0, 5])
@pytest.mark.parametrize("case", [case for case in CASES if not (case.prepared and case.declined_by)], ids=str)
def test_the_stretches_of_a_training_step_make_scripts(case, rank, monkeypatch):
    launched = []

    def write_a_script(function, *args):
        if is_recording():
            return function(*args)
        key, tensors = [], []
        scripts._flatten(args, key, tensors)
        script = scripts._write.__wrapped__(function, 0, tuple(key), (0,) * len(tensors))
        with record() as launches, Operations() as operations:
            result = function(*args)
        assert not operations.seen and len(script.launches) == len(launches), function
        launched.extend(launch.name for launch in launches)
        return result

    monkeypatch.setattr(backend("triton"), "replay", write_a_script)
    monkeypatch.setattr(Launch, "load", lambda _: SimpleNamespace(run=print, function=0, packed_metadata=0))
    Training(case, META, rank=rank).rehearse(GPUS[90])
    assert "activate_routes" in launched


@pytest.mark.gpu
def test_one_script_serves_other_tensors_of_the_same_shapes(device, kernel_backend):
    problem = Problem(CASES[0], device, kernel_backend)
    problem.run()
    written = scripts._write.cache_info().misses
    problem.original = problem.experts = turnout.Experts(-problem.experts.gate_up.data, problem.experts.down.data * 2)
    problem.x = problem.x.flip(0)
    problem.check(problem.run())
    assert scripts._write.cache_info().misses == written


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
    scripts._flatten([layer], [], given)
    places = scripts._Places(given)
    with record() as launches:
        backend("hopper").forward(layer)
    for launch in launches:
        scripts._with_holes(launch.args, places)
    rows = tokens * top_k * (terms * intermediate + part_bytes * hidden)
    assert rows <= places.scratch_bytes <= backend("hopper").scratch_bytes(layer) <= 1.25 * rows
