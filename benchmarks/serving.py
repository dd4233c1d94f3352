"""vLLM's whole engine on Qwen3-30B-A3B in FP8, at full size with dummy weights, without and with the plugin.

    python benchmarks/serving.py

Both engines share one 80 GB GPU, and take turns. A batch's requests arrive together, with random prompts. The time to
the first token is the mean over its requests; tokens per second are all that it generates, over its whole time.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from harness import DEVICE, begin
from layers import QWEN3
from qwen3 import SIZES
from workers import started

import turnout
from turnout import testing
from turnout.integrations.vllm import register

PROMPT, GENERATED, BATCHES, ROUNDS = 512, 128, (1, 64), 3
FEW = 8  # tokens, enough that the first request is still decoding when the last one begins to
QWEN3_30B_FP8 = SIZES | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "num_hidden_layers": 48,
    "intermediate_size": 6144,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 1024,
    "max_num_seqs": max(BATCHES),
    "max_num_batched_tokens": 8192,
    # A server's default graphs reach one prompt's length; with so few sequences they would not.
    "compilation_config": {"cudagraph_capture_sizes": [1, *range(16, max(BATCHES) + 1, 16), PROMPT]},
    "gpu_memory_utilization": 0.4,
    "kv_cache_memory_bytes": 17 * 2**28,  # every request of the largest batch fits
    "disable_log_stats": True,
}


class Server:
    def __init__(self, plugin: bool, options: dict[str, Any]) -> None:
        os.environ |= {"TURNOUT_VLLM": str(int(plugin)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        import vllm

        register()  # a checkout that is not installed has no entry point
        folder, self._random = Path(tempfile.mkdtemp()), random.Random(0)
        (folder / "config.json").write_text(json.dumps(QWEN3_30B_FP8))
        self._engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(model=str(folder), **OPTIONS | options))
        for batch in BATCHES:
            self.serve(batch, FEW)

    def serve(self, batch: int, generated: int = GENERATED) -> dict[str, float]:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=generated, ignore_eos=True, detokenize=False)
        prompts = [self._random.choices(range(QWEN3_30B_FP8["vocab_size"]), k=PROMPT) for _ in range(batch)]
        first, lengths, begun = {}, {}, time.perf_counter()
        for number, prompt in enumerate(prompts):
            self._engine.add_request(f"{begun}-{number}", {"prompt_token_ids": prompt}, sampling)
        while self._engine.has_unfinished_requests():
            for result in self._engine.step():
                first.setdefault(result.request_id, time.perf_counter() - begun)
                lengths[result.request_id] = len(result.outputs[0].token_ids)
        seconds = time.perf_counter() - begun
        assert list(lengths.values()) == [generated] * batch, lengths
        return {
            "tokens_per_second": batch * generated / seconds,
            "first_token_ms": 1e3 * statistics.mean(first.values()),
        }

    def kernel_milliseconds(self, batch: int) -> dict[str, float]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.serve(batch, FEW)
        events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
        return {event.key[:80]: event.device_time_total / 1e3 for event in events}


def our_kernels(tokens: int) -> set[str]:
    experts = testing.random_experts(QWEN3.experts, QWEN3.hidden, QWEN3.intermediate, format="fp8_block", device=DEVICE)
    ids = torch.zeros(tokens, QWEN3.router.top_k, dtype=torch.int32, device=DEVICE)
    x = torch.zeros(tokens, QWEN3.hidden, dtype=torch.bfloat16, device=DEVICE)
    return set(turnout.explain(x, turnout.Routing(ids, ids.float()), experts).kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--options", type=json.loads, default={}, help="more of vLLM's engine arguments, as JSON")
    parser.add_argument("--patience", type=float, default=1200, help="seconds for the engines to start")
    parser.add_argument("--out", type=Path, help="a JSON file for the results, with each kernel's time")
    args, cells = parser.parse_args(), []
    begin()

    def save() -> None:
        if args.out:
            results = {"version": version("vllm"), "options": args.options, "cells": cells}
            args.out.write_text(json.dumps(results, indent=1))

    save()
    starts = {side: partial(Server, side == "plugin", args.options) for side in ("stock", "plugin")}
    with started(starts, args.patience) as servers:
        print(f"\nvLLM {version('vllm')}\n\n| batch | | tokens/s | first token, ms |\n|---:|---|---:|---:|")
        for batch in BATCHES:
            rounds = [{side: server.ask("serve", batch) for side, server in servers.items()} for _ in range(ROUNDS)]
            for side in (side for side, server in servers.items() if server.failure is None):
                runs = [each[side] for each in rounds]
                rate, wait = (statistics.median(run[name] for run in runs) for name in runs[0])
                print(f"| {batch} | {side} | {rate:.1f} | {wait:.1f} |")
                cells.append({"batch": batch, "side": side, "runs": runs})
                save()
        for cell in cells:  # last, as a profiler slows its process for good
            cell["kernel_ms"] = servers[cell["side"]].ask("kernel_milliseconds", cell["batch"]) or {}
            save()
    if any(server.failure for server in servers.values()):
        sys.exit("An engine failed")
    for cell in cells:
        ours = our_kernels(cell["batch"])
        if (ours <= cell["kernel_ms"].keys()) != (cell["side"] == "plugin"):
            sys.exit(f"Turnout's kernels {ours} should run with the plugin, and only then")
    print("Turnout's kernels ran with the plugin, and only then")


if __name__ == "__main__":
    main()
