"""Compiling beside the caller, from an empty cache."""

import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from turnout.backends.common import compiling
from turnout.dispatch import background


@pytest.fixture
def start(tmp_path):
    def start(name, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment |= {"TRITON_CACHE_DIR": str(tmp_path), **variables}
        command, pipe = [sys.executable, "-m", "support.cold_start", name], subprocess.PIPE
        return subprocess.Popen(
            command, env=environment, cwd=Path(__file__).parents[1], stdout=pipe, stderr=pipe, text=True
        )

    return start


def finish(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out, errors


def test_the_other_variants_follow_and_the_worker_ends_with_the_program(start, tmp_path):
    worker, errors = finish(start("others_follow", TURNOUT_BACKGROUND="1"))
    assert errors.count("Turnout is compiling kernels") == 1 and str(tmp_path) in errors
    with pytest.raises(ProcessLookupError):
        os.kill(int(worker), 0)


def test_a_thread_that_arrives_while_another_announces_stays_quiet(caplog, monkeypatch, tmp_path):
    def let_another_in(record):
        if threading.current_thread() is not other:
            other.start()
            other.join()
        return True

    other = threading.Thread(target=compiling.announce, args=(str(tmp_path),))
    monkeypatch.setattr(logging.getLogger("turnout"), "filters", [let_another_in])
    compiling.announce(str(tmp_path))
    assert len(caplog.records) == 1


def test_it_can_be_turned_off(start):
    finish(start("opted_out", TURNOUT_BACKGROUND="0"))


def test_kernels_compile_while_tritons_hooks_are_set(start):
    finish(start("monitored", TURNOUT_BACKGROUND="0"))


def test_ranks_that_share_a_cache_compile_a_kernel_once(start):
    ranks = [start("one_rank", TURNOUT_BACKGROUND="0") for _ in range(2)]
    assert sorted(int(finish(rank)[0]) for rank in ranks) == [0, 1]


def test_the_switch_takes_only_0_and_1(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKGROUND", "off")
    with pytest.raises(ValueError, match="TURNOUT_BACKGROUND: expected one of '0', '1'"):
        background.start([])
