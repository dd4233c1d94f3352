"""What users wait for besides the GPU: the host's time when the token count changes, and compiling from an empty cache.

Each cold run is a process with a Triton cache of its own. They load their models side by side, and then take turns at
the cores. The model is two layers of Qwen3-30B-A3B; all its layers share their kernels.
"""

import argparse
import math
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from harness import DEVICE
from torch.nn.attention import SDPBackend, sdpa_kernel

import turnout
from turnout import testing

MAX_TOKENS, STEPS, GRACE_SECONDS = 16384, 200, 15
COLD_RUNS = [(format, warms_up) for warms_up in (True, False) for format in ("dense", "mxfp4")]


def host_microseconds(call: Callable[[int], object], counts: list[int]) -> float:
    """The median on an idle GPU."""
    times = []
    for count in counts:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(count)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def host_times() -> None:
    experts, router = testing.random_experts(128, 2048, 768, device=DEVICE), turnout.Router(8)
    x, logits = testing.random_rows(8 * 8192, 2048, device=DEVICE), testing.random_rows(4096, 128, device=DEVICE)
    trained = turnout.Experts(*(each.data.clone().requires_grad_() for each in (experts.gate_up, experts.down)))
    leaves, ends = (trained.gate_up.data, trained.down.data), torch.arange(1, 129, device=DEVICE).int() * 500

    def inference(count: int) -> torch.Tensor:
        return turnout.moe(x[:count], logits[:count], router, experts)

    def training(count: int) -> object:
        return torch.autograd.grad(turnout.moe(x[:count], logits[:count], router, trained), leaves, x[:count])

    def sorted_rows(count: int) -> object:
        gate, up = turnout.grouped_mm(x[: 61000 + count], leaves[0], ends=ends).chunk(2, 1)
        out = turnout.grouped_mm(torch.nn.functional.silu(gate) * up, leaves[1], ends=ends)
        return torch.autograd.grad(out, leaves, x[: len(out)])

    print(f"{'host time, us':<26}{'repeated':>10}{'new count':>11}{'ratio':>7}")
    counts = random.Random(0).sample(range(3100, 4096), 200)
    for call in inference, training, sorted_rows:
        call(4096)
        turns = [
            (host_microseconds(call, [4096] * 20), host_microseconds(call, counts[turn::10])) for turn in range(10)
        ]
        repeated, new = map(statistics.median, zip(*turns, strict=True))
        print(f"{call.__name__.replace('_', ' '):<26}{repeated:>10.0f}{new:>11.0f}{new / repeated:>7.2f}", flush=True)
    for count in 1, 8:
        print(f"{f'inference, T = {count}':<26}{host_microseconds(inference, [count] * 200):>10.0f}", flush=True)


def build(format: str) -> Any:
    """Dense experts are trained, and quantised ones get LoRA."""
    import transformers
    from model import SIZES

    from turnout.integrations.transformers import quantize_experts, register

    register()
    config = transformers.Qwen3MoeConfig(**SIZES | {"num_hidden_layers": 2, "vocab_size": 1024})
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype="bfloat16", experts_implementation="turnout"
        )
    if format != "dense":
        quantize_experts(model, format)
        turnout.nn.add_lora(model, 16)
    return model.train()


def steps(model: Any) -> Iterator[float]:
    """The seconds of each. Their lengths are spread evenly over the octaves, after a first one of 4096."""
    generator, length = random.Random(0), 4096
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1e-4)
    while True:
        start, ids = time.perf_counter(), torch.randint(1024, (1, length), device=DEVICE)
        model(ids, use_cache=False).logits.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        yield time.perf_counter() - start
        length = round(2 ** generator.uniform(0, math.log2(MAX_TOKENS)))


@sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # cuDNN's attention would compile for each new length
def cold_run(format: str, warms_up: bool, folder: str, parent: Connection) -> None:
    os.environ["TRITON_CACHE_DIR"] = folder
    import triton

    model, compiled = build(format), []
    triton.knobs.compilation.listener = lambda src, **_: compiled.append(src.name)
    parent.send("ready")
    parent.recv()
    training, start = steps(model), time.perf_counter()
    if warms_up:
        count = turnout.warmup(model, max_tokens=MAX_TOKENS, progress=False)
        seconds = time.perf_counter() - start
        compiled.clear()
        longest = max(next(training) for _ in range(STEPS))
        later = f"{len(compiled)} more in {STEPS} steps, the longest of which took {longest:.2f} s"
        parent.send(f"warmup took {seconds:.1f} s for {count} kernels; {later} {' '.join(compiled)}")
    else:
        first = next(training)
        time.sleep(GRACE_SECONDS)  # so that every other variant is first met in the steps that count
        longest = max(next(training) for _ in range(STEPS))
        parent.send(
            f"the first step took {first:.1f} s; from {GRACE_SECONDS} s later, the longest took {longest:.2f} s"
        )


def cold_runs() -> None:
    context, started = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for number, run in enumerate(COLD_RUNS):
            started[run], there = context.Pipe()
            context.Process(target=cold_run, args=(*run, f"{folder}/{number}", there), daemon=True).start()
            there.close()
        for child in started.values():
            child.recv()
        for (format, _), child in started.items():
            child.send("your turn")
            print(f"{'bf16' if format == 'dense' else f'LoRA over {format}'}: {child.recv()}", flush=True)


def main() -> None:
    parts = {"host": host_times, "cold": cold_runs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores", flush=True)
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
