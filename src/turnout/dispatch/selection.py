"""Which backend does a piece of work. Backends are imported when first wanted, so a CPU never needs Triton."""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

from ..backends import Layer, Matmul
from ..device import Gpu
from ..errors import bad_value

_PACKAGES = {"hopper": "gluon.hopper", "ampere": "gluon.ampere", "triton": "triton", "torch": "torch"}
GLUON = ("hopper", "ampere")


def choose(work: Layer | Matmul, wanted: str | None) -> str:
    """The backend that is `wanted`, or else the best one that takes the work."""
    names = candidates(work.gpu) if wanted is None else (wanted,)
    for name in names:
        if (refusal if wanted else reason_to_pass_over)(name, work) is None:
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
    if gpu.capability == 90:
        return "hopper", "triton"
    return ("ampere", "triton") if gpu.capability // 10 in (8, 12) else ("triton",)


def best_present(gpu: Gpu | None) -> str:
    """The first candidate that loads, whatever the work."""
    *better, last = candidates(gpu)
    return next((name for name in better if _absence(name, gpu) is None), last)


def refusal(name: str, work: Layer | Matmul) -> str | None:
    return _absence(name, work.gpu) or backend(name).decline(work)


def reason_to_pass_over(name: str, work: Layer | Matmul) -> str | None:
    """Unless it is asked for by name, a backend also leaves what the next one does faster."""
    if reason := refusal(name, work):
        return reason
    return backend(name).defer(work) if hasattr(backend(name), "defer") else None


def sorter(wanted: str | None, gpu: Gpu | None) -> ModuleType:
    """The backend for `router_logits`, `route` and `plan`. The Gluon backends have no kernels for these."""
    name = wanted or candidates(gpu)[-1]
    if reason := _absence(name, gpu):
        raise bad_value("backend", "one that can run this call", f"{name!r}, which cannot ({reason})")
    return backend("torch" if name == "torch" else "triton")


@cache
def backend(name: str) -> ModuleType:
    return import_module(f"..backends.{_PACKAGES[name]}", __package__)


def _absence(name: str, gpu: Gpu | None) -> str | None:
    where = "no GPU" if gpu is None else gpu.name
    if name == "hopper" and (gpu is None or gpu.capability != 90):  # compiling for another GPU aborts the process
        return f"it needs an SM90 GPU, and the tensors are on {where}"
    if name == "ampere" and name not in candidates(gpu):
        return f"it needs an SM80, SM86, SM89 or SM120 GPU, and the tensors are on {where}"
    if name == "triton" and gpu is None and not _interpreted():
        return "it needs tensors on a CUDA GPU, or TRITON_INTERPRET=1"
    if name != "torch" and gpu is not None and gpu.capability < 80:
        return f"it needs SM80 or later, and {where} is SM{gpu.capability}"
    return _import_error(name) if name in GLUON else None


def _interpreted() -> bool:
    try:
        from triton import knobs
    except ImportError:
        return False
    return knobs.runtime.interpret


@cache
def _import_error(name: str) -> str | None:
    try:
        backend(name)
    except Exception as error:  # Gluon is experimental, and a change in it can surface as any kind of error
        reason = f"it does not load with this version of Triton ({type(error).__name__}: {error})"
        message = f"Turnout's {name.title()} backend is off, as {reason}. The Triton backend runs instead."
        warnings.warn(message, stacklevel=2)
        return reason
    return None
