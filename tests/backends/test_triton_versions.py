"""Gluon is experimental. Where it cannot be used, Hopper gets the Triton backend and one warning."""

import sys
import warnings

import pytest
import triton

from support.cases import Case, Problem
from support.compiler import GPUS
from turnout import functional
from turnout.backends.common import replay
from turnout.dispatch import selection

HOPPER = "turnout.backends.gluon"


@pytest.fixture
def fresh_hopper(monkeypatch, device):
    """A process on Hopper that has not imported that backend yet. Without a GPU, the interpreter plays the part."""
    if device.type == "cpu":
        monkeypatch.setattr(functional, "gpu_of", lambda _: GPUS[90]._replace(pdl=False))
    elif functional.gpu_of(device).capability != 90:
        pytest.skip("needs SM90, or no GPU")

    def forget():
        for cached in (selection.backend, selection._import_error):
            cached.cache_clear()
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(HOPPER)}

    monkeypatch.setattr(replay, "_LIBRARY", replay._Library())
    loaded = forget()
    yield
    forget()
    sys.modules.update(loaded)


SPOILERS = {
    "this is 3.10.0": lambda patch: patch.setattr(triton, "__version__", "3.10.0"),
    "ModuleNotFoundError": lambda patch: patch.setitem(sys.modules, "triton.experimental.gluon.nvidia.hopper", None),
    "AttributeError": lambda patch: patch.delattr("triton.experimental.gluon.language.BlockedLayout"),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_the_triton_backend_runs_and_warns_once(fresh_hopper, monkeypatch, device, reason):
    SPOILERS[reason](monkeypatch)
    problem = Problem(Case("bf16"), device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (1, 2):
            problem.draw(tokens)
            problem.check(problem.run())
        with pytest.raises(ValueError, match=f"backend.*{reason}"):
            problem.run(backend="hopper")
    (message,) = (str(each.message) for each in caught if "Hopper" in str(each.message))
    assert reason in message and "Triton backend runs instead" in message


def test_the_installed_triton_is_usable():
    assert [selection.best_present(GPUS[each]) for each in (86, 90, 100)] == ["ampere", "hopper", "triton"]
