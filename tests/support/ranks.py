"""Real processes in one process group on loopback. They start once, and run whichever functions they are sent."""

import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, size, folder, backend="gloo", patience=120):
        self.size, self._folder, self._backend, self._patience = size, folder, backend, patience
        self._processes, self._pipes = [], []

    def run(self, function, *args, **options):
        """Calls `function` on every rank. Fails if one of them raises, dies or hangs."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, options))
        try:
            waiting = list(self._pipes)
            while waiting:
                ready = wait(waiting, self._patience)
                assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    failure = pipe.recv()
                    assert failure is None, f"rank {self._pipes.index(pipe)} failed:\n{failure}"
                    waiting.remove(pipe)
        except BaseException:
            self.stop()  # the others may be waiting in a collective
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.is_available() else "forkserver"
        )  # CUDA cannot fork
        multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
        store = self._folder / "store"
        store.unlink(missing_ok=True)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._backend, store, rank, self.size), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def _serve(pipe, backend, store, rank, size):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new memory with NaN
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=store.as_uri(), rank=rank, world_size=size)
    while True:
        function, args, options = pipe.recv()
        try:
            function(*args, **options)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
