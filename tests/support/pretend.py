"""Makes CPU tensors pass for an H100's, so that launch scripts are written and run. No kernel compiles or starts."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from support.compiler import GPUS
from turnout import functional, ops
from turnout.backends.common import compiling, replay, script
from turnout.backends.common.launch import Launch

_BINDERS = {}


def binder(kernel):
    """Beside the interpreter no function can be hashed."""
    if kernel.fn not in _BINDERS:
        twin = triton.JITFunction(kernel.fn, **kernel.kwargs) if isinstance(kernel, InterpretedFunction) else kernel
        _BINDERS[kernel.fn] = SimpleNamespace(bind=compiling._binder.__wrapped__(twin, 90), params=twin.params)
    return _BINDERS[kernel.fn]


def variant(launch, capability):
    args = [each.fn.__module__ + each.fn.__name__ if hasattr(each, "fn") else each for each in launch.args]
    return launch.name + repr(binder(launch.kernel).bind(*args, **launch.options)[1:])


class Started(list):
    """A variant, its programs and its arguments for each launch."""

    scratch = None  # where the last scratch buffer began and ended

    def allocate(self, *args, **options):
        buffer = torch.empty(*args, **options)
        self.scratch = buffer.data_ptr(), buffer.data_ptr() + buffer.nbytes
        return buffer


@contextmanager
def pretend_gpu(gpu=GPUS[90]):
    """Gives the library of scripts, and what they start."""
    started, library = Started(), replay._Library()

    def load(launch, capability):
        name = variant(launch, capability)
        return SimpleNamespace(
            run=lambda *args: started.append((name, args[0], args[9:])), function=0, packed_metadata=0
        )

    with (
        patch.multiple(Launch, load=load, variant=variant),
        patch.object(InterpretedFunction, "params", property(lambda kernel: binder(kernel).params), create=True),
        patch.dict(script._NAMES, empty=started.allocate),
        patch.object(replay, "_LIBRARY", library),
        patch.object(script, "driver", SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda _: 0))),
        patch.multiple(torch.cuda, current_device=lambda: None, device_of=nullcontext),
        patch.object(replay, "gpu_of", lambda _: gpu),
        patch.object(functional, "gpu_of", lambda _: gpu),
        patch.object(ops, "gpu_of", lambda _: gpu),
    ):
        yield library, started


def empty_batch(problem, tokens):
    """The arguments and options of a problem's call for another count. Only their layout counts."""

    def rows(tensor):
        is_token_minor = tensor.ndim == 2 and tensor.stride(1) > 1
        return (
            tensor.new_empty(tensor.shape[1], tokens).T
            if is_token_minor
            else tensor.new_empty(tokens, *tensor.shape[1:])
        )

    growing = problem.tensors.keys() & {"x_scale", "expert_ids", "shared_scale"}
    options = problem.options | {name: rows(problem.tensors[name]) for name in growing}
    return (rows(problem.x), rows(problem.logits), *problem.args[2:]), options
