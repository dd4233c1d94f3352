"""Programs that compile from an empty cache, each in a process of its own with no interpreter.

    python -m support.cold_start NAME

Without a GPU they compile for an H100, and only `route` and `plan`, whose kernels are small.
"""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import triton

import turnout
from support.compiler import GPUS
from turnout.backends.common import compiling
from turnout.backends.common.launch import Launch
from turnout.dispatch import background
from turnout.dryrun.meta import describe
from turnout.dryrun.variants import distinct_launches, launches
from turnout.dryrun.worker import AbsentGpu

GPU = GPUS[90]
PLAN = describe(turnout.plan, torch.zeros(4, 2, dtype=torch.int32), 8)
compiled = []


def note_compiling():
    triton.runtime.driver.set_active(AbsentGpu(90))
    Launch._load = Launch.compile  # nothing can be loaded here
    triton.knobs.compilation.listener = lambda src, cache_hit, **_: cache_hit or compiled.append(src.name)


def first_call():
    with background.ahead_of(PLAN, GPU):
        for launch in launches(PLAN, GPU, 4):
            launch.load(90)


def await_variants(wanted, seconds):
    deadline = time.monotonic() + seconds
    while not all(map(compiling.is_cached, wanted)) and time.monotonic() < deadline:
        time.sleep(0.1)


def others_follow():
    """Also from threads, and with a fork that must leave the worker alone."""
    threads = [threading.Thread(target=first_call) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if os.fork() == 0:
        sys.exit()
    os.wait()
    assert len(compiled) <= 1
    wanted = distinct_launches(PLAN, GPU, background.USUAL_TOKENS)
    await_variants(wanted, 300)
    compiled.clear()
    for launch in reversed(wanted.values()):  # the worker hashed them in another order
        launch.load(90)
    assert len(wanted) > 2 and compiled == []
    print(background._worker.process.pid)


def opted_out():
    first_call()
    assert background._worker.process is None and len(compiled) == 1


def monitored():
    """As vLLM is once it has warmed up. This kernel has a record among its constants."""
    hook = triton.knobs.runtime.jit_cache_hook = triton.knobs.runtime.jit_post_compile_hook = lambda **_: None
    for launch in launches(describe(turnout.route, torch.zeros(4, 8), turnout.Router(2)), GPU, 4):
        launch.load(90)
    assert compiled and triton.knobs.runtime.jit_cache_hook is triton.knobs.runtime.jit_post_compile_hook is hook


def one_rank():
    """Waits for the other, so that both want the kernel at once."""
    folder = Path(compiling.cache_folder())
    (folder / f"rank-{os.getpid()}").touch()
    while len(list(folder.glob("rank-*"))) < 2:
        time.sleep(0.01)
    first_call()
    print(len(compiled))


if __name__ == "__main__":
    note_compiling()
    globals()[sys.argv[1]]()
