"""With a GPU the kernels run on it. Without one, the Triton backend runs in the interpreter.

`--as-sm` runs another GPU's PTX instead: on a Hopper GPU, or without one in the emulator.
"""

import os
from contextlib import ExitStack

import pytest
import torch

KERNEL_FOLDERS = "api", "backends", "formats", "training"

os.environ.setdefault("TURNOUT_BACKGROUND", "0")  # most layers here meet only a few token counts
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before another conftest.py imports Triton
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--as-sm", type=int, choices=[80, 86, 89, 90, 120], help="run the kernels of that GPU")


def pytest_configure(config):
    """`support.hardware` may be imported only after this."""
    capability = config.getoption("as_sm")
    if torch.cuda.is_available():
        if capability is not None:
            disguise_hopper(capability)
    elif capability is None:
        from support import interpreter  # noqa: F401
    else:
        del os.environ["TRITON_INTERPRET"]
        from support.emulator import emulated

        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(emulated(capability))


def disguise_hopper(capability):
    from support.disguise import disguise

    if torch.cuda.get_device_capability() != divmod(capability, 10):  # as it is in a worker, which is born disguised
        if torch.cuda.get_device_capability() != (9, 0) or capability > 90:
            raise pytest.UsageError(f"--as-sm: this GPU cannot run the code of SM{capability}")
        disguise(capability)


def pytest_generate_tests(metafunc):
    from support.hardware import GLUON_BACKENDS

    given = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    given = {name for names in given for name in (names.replace(",", " ").split() if isinstance(names, str) else names)}
    for name, others in ("backend", ["torch", "triton"]), ("kernel_backend", ["triton"]):
        if name in metafunc.fixturenames and name not in given:
            metafunc.parametrize(name, [*others, *GLUON_BACKENDS])


def pytest_collection_modifyitems(config, items):
    from support.hardware import IS_EMULATED

    if IS_EMULATED:
        config.hook.pytest_deselected(items=[item for item in items if not runs_kernels(item)])
        items[:] = filter(runs_kernels, items)


def runs_kernels(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_plain = any(isinstance(value, str) and value == "torch" for value in values)
    return item.path.parent.name in KERNEL_FOLDERS and "device" in item.fixturenames and not is_plain


def pytest_runtest_setup(item):
    from support.hardware import GPU, HAS_GPU

    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("compiled") and GPU is None:
        pytest.skip("needs a GPU, or --as-sm")


@pytest.fixture
def device():
    from support.hardware import DEVICE

    return DEVICE


@pytest.fixture(autouse=True)
def poisoned():
    """`torch.empty` gives NaN, or the largest integer, so that an element that nobody wrote cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def unpoisoned(poisoned):
    """For huge untouched buffers, and for races: poisoning puts a fill between launches that would overlap."""
    torch.use_deterministic_algorithms(False)
