"""With a GPU the kernels run on it. Without one, the Triton backend runs in the interpreter."""

import os

import pytest
import torch

from support.hardware import HAS_GPU, HOPPER

os.environ.setdefault("TURNOUT_BACKGROUND", "0")  # most layers here meet only a few token counts
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from support import interpreter  # noqa: F401
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(params=["torch", "triton", HOPPER])
def backend(request):
    return request.param


@pytest.fixture(params=["triton", HOPPER])
def kernel_backend(request):
    return request.param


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
