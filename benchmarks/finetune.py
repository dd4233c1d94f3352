"""A LoRA step of Qwen3-30B-A3B with random weights and 8 layers: stock PEFT, and the same config on Turnout.

A step is the forward and backward pass of 4096 tokens, and AdamW. LoRA of rank 16 is on attention and on the experts.
Times are wall-clock medians of turns. The peak is all that one model needs: weights, optimiser and temporaries.
"""

import argparse
import math
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from harness import compiling

from turnout import Experts, Lora, Routing, Weight, quantize, training
from turnout.backends.common.launch import Launch, record
from turnout.convert.prepare import pack
from turnout.device import Gpu
from turnout.dispatch.calls import LayerCall
from turnout.dispatch.selection import has_hopper

STOCK = "stock PEFT"
SIDES = {STOCK: None, "Turnout, bf16": None, "Turnout, MXFP4": "mxfp4", "Turnout, INT4": "int4"}
TINY = {"vocab_size": 64, "hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 8, "num_hidden_layers": 2}
EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 128, 2048, 768, 8
TOKENS, RANK, ROUNDS, REPEATS, GIB = 4096, 16, 5, 2, 2**30


class Tuning:
    def __init__(self, side: str, changes: dict[str, int], device: str) -> None:
        import peft  # here, so that the processes that compile start sooner
        import transformers
        from model import SIZES

        from turnout.integrations.transformers import quantize_experts, register

        register()
        torch.manual_seed(0)
        options = {} if side == STOCK else {"experts_implementation": "turnout"}
        with torch.device(device):
            config = transformers.Qwen3MoeConfig(**SIZES | changes)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16", **options)
            if format := SIDES[side]:
                quantize_experts(model, format)
            lora = peft.LoraConfig(
                r=RANK,
                lora_alpha=RANK,
                target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
                target_parameters=["experts.gate_up_proj", "experts.down_proj"],
            )
            self.model = peft.get_peft_model(model, lora).train()
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
        self.losses: list[torch.Tensor] = []

    def step(self, ids: torch.Tensor) -> None:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())

    def milliseconds(self, ids: torch.Tensor) -> float:
        synchronize = torch.get_device_module(ids.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            self.step(ids)
        synchronize()
        return 1e3 * (time.perf_counter() - start) / REPEATS

    def peak_bytes(self, ids: torch.Tensor) -> float:
        """The other sides' models are in memory too, and are not counted."""
        states = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        held = sum(each.nbytes for each in (*self.model.parameters(), *self.model.buffers(), *states))
        if not ids.is_cuda:
            return math.nan
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.step(ids)
        return held + torch.cuda.max_memory_allocated() - before


def calls() -> list[LayerCall]:
    """What the model asks of Turnout, on meta tensors."""

    def weight(format: str | None, outputs: int, inputs: int) -> Weight:
        data = torch.empty(EXPERTS, outputs, inputs, dtype=torch.bfloat16)
        lora = Lora(torch.empty(EXPERTS, RANK, inputs), torch.empty(EXPERTS, outputs, RANK))
        return replace(quantize(data, format) if format else Weight(data), lora=lora)

    found = []
    with torch.device("meta"):
        x = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16)
        routing = Routing(torch.empty(TOKENS, TOP_K, dtype=torch.int64), x.new_empty(TOKENS, TOP_K))
        for format in dict.fromkeys(SIDES.values()):
            experts = Experts(weight(format, 2 * INTERMEDIATE, HIDDEN), weight(format, HIDDEN, INTERMEDIATE))
            found.append(LayerCall(x, None, routing, experts, None, None, x.dtype, "fast", False, None, None, None))
    return found


def step_launches(call: Any, gpu: Gpu) -> list[Launch]:
    call, kept = call._replace(experts=pack(call.experts) if has_hopper(gpu) else call.experts), []
    factors = [each for weight in (call.experts.gate_up, call.experts.down) for each in (weight.lora.a, weight.lora.b)]
    with record() as found, torch.no_grad():
        training.gradients(call, [call.x, call.routing.weights, *factors], training.layer(call, gpu, kept), kept, gpu)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, which only tries this script")
    is_tiny = parser.parse_args().tiny
    if not is_tiny and not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    changes, tokens, device = (TINY, 32, "cpu") if is_tiny else ({}, TOKENS, "cuda")

    with nullcontext() if is_tiny else compiling(calls, step_launches):
        sides = {side: Tuning(side, changes, device) for side in SIDES}
        ids = torch.randint(sides[STOCK].model.config.vocab_size, (1, tokens), device=device)
        sides[STOCK].step(ids)
    for side in list(sides)[1:]:
        sides[side].step(ids)
    rounds = [{side: each.milliseconds(ids) for side, each in sides.items()} for _ in range(ROUNDS)]
    times = {side: statistics.median(each[side] for each in rounds) for side in sides}
    peaks = {side: each.peak_bytes(ids) for side, each in sides.items()}

    print(f"{'CPU' if is_tiny else torch.cuda.get_device_name()}, {tokens} tokens, PEFT {version('peft')}")
    print(f"{'':<16}{'ms':>8}{'speed-up':>10}{'peak GiB':>10}{'of stock':>10}{'first loss':>12}{'last loss':>11}")
    for side, each in sides.items():
        speed = f"{times[side]:>8.1f}{times[STOCK] / times[side]:>10.2f}"
        memory = f"{peaks[side] / GIB:>10.2f}{peaks[side] / peaks[STOCK]:>10.2f}"
        print(f"{side:<16}{speed}{memory}{each.losses[0].item():>12.3f}{each.losses[-1].item():>11.3f}")
    sys.exit(not all(each.losses[-1] < each.losses[0] for each in sides.values()))


if __name__ == "__main__":
    main()
