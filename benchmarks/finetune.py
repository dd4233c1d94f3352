"""A LoRA step of Qwen3-30B-A3B with random weights and 8 layers: stock PEFT, and the same config on Turnout.

A step is the forward and backward pass of 4096 tokens, and AdamW. LoRA of rank 16 is on attention and on the experts.
Times are wall-clock medians of turns. The peak is all that one model needs: weights, optimiser and temporaries.
"""

import argparse
import math
import statistics
import sys
import time
from importlib.metadata import version

import peft
import torch
import transformers
from model import SIZES

import turnout
from turnout.integrations.transformers import quantize_experts, register

STOCK = "stock PEFT"
SIDES = {STOCK: None, "Turnout, bf16": None, "Turnout, MXFP4": "mxfp4", "Turnout, INT4": "int4"}
TINY = {"vocab_size": 64, "hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 8, "num_hidden_layers": 2}
TOKENS, RANK, ROUNDS, REPEATS, GIB = 4096, 16, 5, 2, 2**30


class Tuning:
    def __init__(self, side: str, changes: dict[str, int], device: str) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, which only tries this script")
    is_tiny = parser.parse_args().tiny
    if not is_tiny and not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU")
    changes, tokens, device = (TINY, 32, "cpu") if is_tiny else ({}, TOKENS, "cuda")

    sides = {side: Tuning(side, changes, device) for side in SIDES}
    ids = torch.randint(sides[STOCK].model.config.vocab_size, (1, tokens), device=device)
    for side, each in sides.items():
        if side != STOCK:
            turnout.warmup(each.model, max_tokens=tokens)
        each.step(ids)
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
