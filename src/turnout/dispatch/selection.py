"""Which backend does a piece of work. Backends are imported when first wanted, so a CPU never needs Triton."""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

from ..backends import Layer, Matmul
from ..device import Gpu
from ..errors import bad_value

BEST_FIRST = ("hopper", "triton")
_PACKAGES = {"hopper": "gluon.hopper", "triton": "triton", "torch": "torch"}


def choose(work: Layer | Matmul, wanted: str | None) -> str:
    """The backend that is `wanted`, or else the best one that takes the work."""
    names = candidates(work.gpu) if wanted is None else (wanted,)
    for name in names:
        if refusal(name, work) is None:
            return name
    reasons = "; ".join(f"{name}: {refusal(name, work)}" for name in names)
    if wanted is not None:
        raise bad_value("backend", "one that can run this call", f"{wanted!r}, which cannot ({reasons})")
    raise ValueError(
        f"No GPU backend can run this call ({reasons}). backend='torch' can, but it is slow and waits for the GPU, "
        "so it is used only when asked for by name."
    )


def candidates(gpu: Gpu | None) -> tuple[str, ...]:
    if gpu is None:
        return ("torch",)
    return BEST_FIRST if gpu.capability == 90 else ("triton",)


def has_hopper(gpu: Gpu | None) -> bool:
    return _absence("hopper", gpu) is None


def refusal(name: str, work: Layer | Matmul) -> str | None:
    return _absence(name, work.gpu) or backend(name).decline(work)


def sorter(wanted: str | None, gpu: Gpu | None) -> ModuleType:
    """The backend for `router_logits`, `route` and `plan`. The Hopper backend has no kernels of its own for these."""
    name = wanted or candidates(gpu)[-1]
    if reason := _absence(name, gpu):
        raise bad_value("backend", "one that can run this call", f"{name!r}, which cannot ({reason})")
    return backend("torch" if name == "torch" else "triton")


@cache
def backend(name: str) -> ModuleType:
    return import_module(f"..backends.{_PACKAGES[name]}", __package__)


def _absence(name: str, gpu: Gpu | None) -> str | None:
    if name == "hopper":
        if gpu is None or gpu.capability != 90:  # compiling its kernels for another GPU aborts the process
            return f"it needs an SM90 GPU, and the tensors are on {'no GPU' if gpu is None else gpu.name}"
        return _hopper_import_error()
    if name == "triton":
        if gpu is None and not _interpreted():
            return "it needs tensors on a CUDA GPU, or TRITON_INTERPRET=1"
        if gpu is not None and gpu.capability < 80:
            return f"it needs SM80 or later, and {gpu.name} is SM{gpu.capability}"
    return None


def _interpreted() -> bool:
    try:
        from triton import knobs
    except ImportError:
        return False
    return knobs.runtime.interpret


@cache
def _hopper_import_error() -> str | None:
    try:
        backend("hopper")
    except Exception as error:  # Gluon is experimental, and a change in it can surface as any kind of error
        reason = f"it does not load with this version of Triton ({type(error).__name__}: {error})"
        warnings.warn(f"Turnout's Hopper backend is off, as {reason}. The Triton backend runs instead.", stacklevel=2)
        return reason
    return None
