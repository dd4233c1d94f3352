"""The one way in which kernels are started, so that a pass can also be listed or compiled without running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

# Whoever runs a call may leave a function here, which is called before that call waits for the compiler.
before_compiling: ContextVar[Callable[[], None] | None] = ContextVar("before_compiling", default=None)


class Launch(NamedTuple):
    """Its methods import Triton."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def effort(self) -> int:
        """A rank by how long it takes to compile."""
        return ("gemm" in self.name) + ("tiled" in self.name)

    def variant(self, capability: int) -> str:
        from .compiling import variant_of

        return variant_of(self.kernel, self.args, self.options, capability)

    def compile(self) -> Any:
        """Compiles for the current device, or finds the kernel in Triton's cache."""
        from .compiling import compiler

        with compiler(self.kernel, self.args):
            return self.kernel.warmup(*self.args, grid=(self.programs,), **self.options)

    def load(self, capability: int) -> Any:
        """Also builds the launcher and loads the code, as the first launch would."""
        from . import compiling

        variant = self.variant(capability)
        if compiling.is_cached(variant):
            return self._load()
        compiling.announce(compiling.cache_folder())
        if (notify := before_compiling.get()) is not None:
            notify()
        return compiling.once(variant, self._load)

    def _load(self) -> Any:
        from .compiling import compiler

        with compiler(self.kernel, self.args):
            kernel = self.compile()
            kernel._init_handles()
        return kernel

    def run(self) -> None:
        from .compiling import compiler

        with compiler(self.kernel, self.args):
            self.kernel[(self.programs,)](*self.args, **self.options)


_recording: ContextVar[list[Launch] | None] = ContextVar("recording", default=None)


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Grids have one axis, because the others stop at 65535. `options` are Triton's own, such as `num_warps`."""
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns unless told, as its default is about to change
    options.setdefault("sanitize_overflow", False)  # these checks take time to build, and are dropped unless debugging
    wanted, recording = Launch(kernel, programs, args, options), _recording.get()
    if recording is None:
        wanted.run()
    else:
        recording.append(wanted)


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
