"""The one way in which kernels are started, so that a pass can also be listed or compiled without running."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

# Triton's hooks are global, and a kernel that one thread is loading looks loaded to another.
_COMPILER = threading.RLock()


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.__name__

    def compile(self) -> Any:
        """Compiles for the current device, or finds the kernel in Triton's cache."""
        with _COMPILER:
            return self.kernel.warmup(*self.args, grid=(self.programs,), **self.options)

    def load(self) -> Any:
        """Also builds the launcher and loads the code, as the first launch would."""
        with _COMPILER:
            kernel = self.compile()
            kernel._init_handles()
        return kernel


_recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Grids have one axis, because the others stop at 65535. `options` are Triton's own, such as `num_warps`."""
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns unless told, as its default is about to change
    recording = _recording.get()
    if recording is None:
        with _COMPILER:
            kernel[(programs,)](*args, **options)
    else:
        recording.append(Launch(kernel, programs, args, options))


def is_recording() -> bool:
    return _recording.get() is not None


@contextmanager
def record() -> Iterator[list[Launch]]:
    """Inside, launches are listed instead of run, so the tensors may be on any device, "meta" included."""
    launches: list[Launch] = []
    token = _recording.set(launches)
    try:
        yield launches
    finally:
        _recording.reset(token)
