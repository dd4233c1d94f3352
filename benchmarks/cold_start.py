"""How long training waits for the compiler, from an empty cache, with `warmup` and without.

Each run is a process with a Triton cache of its own. They load their models side by side, and then take turns at the
cores. The model is two layers of Qwen3-30B-A3B; all its layers share their kernels.
"""

import argparse
import math
import os
import random
import sys
import tempfile
import time
from functools import partial

import qwen3
import torch
import triton
from harness import DEVICE, begin
from meters import wall_milliseconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from workers import started

import turnout

FORMATS = {"bf16": None, "LoRA over MXFP4": "mxfp4"}
MAX_TOKENS, FIRST_TOKENS, VOCABULARY, STEPS, GRACE_SECONDS, PATIENCE = 16384, 4096, 1024, 200, 15, 300


class Training:
    """Dense experts are trained, and quantised ones get LoRA."""

    def __init__(self, format: str | None, cache: str) -> None:
        os.environ["TRITON_CACHE_DIR"] = cache
        self._model = qwen3.build(format=format, num_hidden_layers=2, vocab_size=VOCABULARY)
        if format is not None:
            turnout.nn.add_lora(self._model, 16)
        trained = [each for each in self._model.train().parameters() if each.requires_grad]
        self._optimizer = torch.optim.SGD(trained, 1e-4)

    def with_warmup(self) -> str:
        start = time.perf_counter()
        count = turnout.warmup(self._model, max_tokens=MAX_TOKENS, progress=False)
        seconds, compiled = time.perf_counter() - start, []
        triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)
        longest = max(self._seconds(FIRST_TOKENS), self._longest_of(STEPS - 1))
        later = f"{len(compiled)} more in {STEPS} steps, the longest of which took {longest:.2f} s"
        return f"warmup took {seconds:.1f} s for {count} kernels; {later} {' '.join(compiled)}"

    def without_warmup(self) -> str:
        first = self._seconds(FIRST_TOKENS)
        time.sleep(GRACE_SECONDS)  # so that every other variant is first met in the steps that count
        longest = self._longest_of(STEPS)
        return f"the first step took {first:.1f} s; from {GRACE_SECONDS} s later, the longest took {longest:.2f} s"

    def _longest_of(self, steps: int) -> float:
        """Their lengths are spread evenly over the octaves."""
        generator = random.Random(0)
        return max(self._seconds(round(2 ** generator.uniform(0, math.log2(MAX_TOKENS)))) for _ in range(steps))

    def _seconds(self, tokens: int) -> float:
        return wall_milliseconds(partial(self._step, tokens)) / 1e3

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # cuDNN's attention would compile for each new length
    def _step(self, tokens: int) -> None:
        ids = torch.randint(VOCABULARY, (1, tokens), device=DEVICE)
        self._model(ids, use_cache=False).logits.float().square().mean().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    begin()
    print(f"{len(os.sched_getaffinity(0))} cores")
    runs = [(name, method) for method in ("with_warmup", "without_warmup") for name in FORMATS]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        starts = {run: partial(Training, FORMATS[run[0]], f"{folder}/{number}") for number, run in enumerate(runs)}
        with started(starts, PATIENCE) as workers:
            for (name, method), worker in workers.items():
                print(f"{name}: {worker.ask(method, patience=PATIENCE) or 'FAILED'}")
                worker.stop()
    sys.exit(any(worker.failure for worker in workers.values()))


if __name__ == "__main__":
    main()
