"""Processes for an engine's checks, as importing an engine patches PyTorch and transformers."""

from importlib import import_module
from importlib.util import find_spec

import pytest

from support.hardware import HAS_GPU
from support.ranks import Ranks

on_a_cpu = pytest.mark.skipif(HAS_GPU, reason="on a GPU it would compile many kernels, or need two")


def _run_check(engine, name, *args):
    getattr(import_module(f"support.{engine}_checks"), name)(*args)


def ranks_fixture(engine, size):
    """It gives a function that runs a check of `support.<engine>_checks`, by name, on every rank."""

    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        if find_spec(engine) is None:
            pytest.skip(f"needs {engine}")
        ranks = Ranks(size, tmp_path_factory.mktemp("ranks"), "nccl" if HAS_GPU else "gloo", patience=400)
        yield lambda *args: ranks.run(_run_check, engine, *args)
        ranks.stop()

    return fixture
