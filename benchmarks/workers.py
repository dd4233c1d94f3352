"""Objects in processes of their own. They start side by side, and are then measured one at a time on an idle GPU."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil


class Worker:
    """`start()` runs in the new process, and gives the object whose methods `ask` calls."""

    def __init__(self, name: Hashable, start: Callable[[], object]) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.failure, (self._pipe, theirs) = name, None, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, start))
        self._process.start()
        theirs.close()

    def ask(self, method: str, *args: Any, patience: float = 120) -> Any:
        """None once it has failed."""
        if self.failure is None:
            with suppress(ConnectionError):  # `answer` finds that it died
                self._pipe.send((method, args))
        return self.answer(patience)

    def answer(self, patience: float) -> Any:
        if self.failure is not None:
            return None
        try:
            result, self.failure = self._pipe.recv() if self._pipe.poll(max(patience, 0)) else (None, "out of time")
        except (EOFError, ConnectionError):
            result, self.failure = None, "its process died"
        if self.failure is not None:
            print(f"{self.name} failed: {self.failure}")
            self.stop()
        return result

    def stop(self) -> None:
        """With any compilers that it has started, which would disturb the others."""
        if self._process.is_alive():
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self._process.kill()
        self._process.join()


@contextmanager
def started(starts: Mapping[Any, Callable[[], object]], patience: float) -> Iterator[dict[Any, Worker]]:
    """Those that are not ready after `patience` seconds have failed."""
    workers, begun = {name: Worker(name, start) for name, start in starts.items()}, time.monotonic()
    try:
        for worker in workers.values():
            worker.answer(begun + patience - time.monotonic())
        print(f"Started in {time.monotonic() - begun:.0f} s")
        yield workers
    finally:
        for worker in workers.values():
            worker.stop()


def _serve(pipe: Connection, start: Callable[[], object]) -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    sys.stdout.reconfigure(line_buffering=True)  # it ends by being killed
    try:
        served = start()
        pipe.send((None, None))
        while True:
            method, args = pipe.recv()
            pipe.send((getattr(served, method)(*args), None))
    except Exception:
        pipe.send((None, traceback.format_exc(limit=-4)))
