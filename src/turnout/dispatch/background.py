"""Has another process compile the kernels that a call will need at other token counts.

Nothing comes back but through Triton's cache, and a call compiles by itself whatever no one else has begun. So if that
process is late or gone, only time is lost. It is neither a thread, which would hold the interpreter's lock for seconds,
nor a fork of a process that has CUDA, nor one of `multiprocessing`, which would run the user's script again.
"""

import atexit
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import NamedTuple

import torch

from ..backends.common.launch import before_compiling
from ..backends.common.outline import CallOutline
from ..device import Gpu
from ..errors import is_switched_on
from .calls import Call, inputs, trained_inputs

USUAL_TOKENS = 16384  # no choice of kernel changes beyond this, unless an expert is rarely chosen
Wanted = Sequence[torch.Tensor] | None  # in training, what needs a gradient without saying so; else None
_WORKER = __name__.removesuffix("dispatch.background") + "dryrun"


class Assignment(NamedTuple):
    """All kernels of a call, for up to `max_tokens` tokens."""

    call: CallOutline
    trained: tuple[bool, ...] | None  # for a training step, which of the call's inputs need a gradient
    gpu: Gpu
    max_tokens: int

    @classmethod
    def of(cls, call: Call, gpu: Gpu, wanted: Wanted, max_tokens: int = USUAL_TOKENS) -> "Assignment":
        """In training the rows are taken to need a gradient too, as they do from the second layer on."""
        tensors, trained = inputs(call), None
        if wanted is not None:
            trained = trained_inputs(call, [tensors[0], *wanted, *(each for each in tensors if each.requires_grad)])
        return cls(CallOutline.of(call), trained, gpu, max_tokens)


class _Worker:
    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.given: set[object] = set()
        self.lock = threading.Lock()

    def give(self, assignments: list[Assignment]) -> None:
        from ..backends.common.compiling import cache_folder

        with self.lock:
            folder = cache_folder()
            new = {(folder, each.call.key, *each[1:]): each for each in assignments}
            if wanted := [each for key, each in new.items() if key not in self.given]:
                self.given.update(new)
                self._send(pickle.dumps((folder, wanted)))

    def _send(self, message: bytes) -> None:
        if self.process is None or self.process.poll() is not None:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{_WORKER}.worker"],
                env=environment | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a kernel that fails there fails again for the call that needs it
                start_new_session=True,
            )
        assert self.process.stdin is not None
        self.process.stdin.write(len(message).to_bytes(8) + message)

    def stop(self) -> None:
        if self.process is not None and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()


_worker = _Worker()


def _disown() -> None:
    global _worker
    if _worker.process is not None and _worker.process.stdin is not None:
        _worker.process.stdin.close()
        _worker.process.returncode = 0  # it is not this process's child
    _worker = _Worker()


os.register_at_fork(after_in_child=_disown)
atexit.register(lambda: _worker.stop())


def start(assignments: list[Assignment]) -> None:
    # An exported solution leaves the worker out.
    if not is_switched_on("TURNOUT_BACKGROUND", "1") or find_spec(_WORKER) is None:
        return
    try:
        _worker.give(assignments)
    except (OSError, pickle.PicklingError, AttributeError) as error:
        logging.getLogger("turnout").warning("Turnout compiles one kernel at a time, as it has no worker: %s", error)


@contextmanager
def ahead_of(call: Call, gpu: Gpu | None, wanted: Wanted = None) -> Iterator[None]:
    """If a kernel has to be compiled inside, the call's other variants are started too."""
    token = before_compiling.set(gpu and (lambda: start([Assignment.of(call, gpu, wanted)])))
    try:
        yield
    finally:
        before_compiling.reset(token)
