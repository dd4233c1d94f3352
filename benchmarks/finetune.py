"""A LoRA step of Qwen3-30B-A3B with random weights and 8 layers: stock PEFT, and the same config on Turnout.

A step is the forward and backward pass of 4096 tokens, and AdamW. LoRA of rank 16 is on attention and on the experts.
Times are wall-clock medians of turns. The peak is all that one model needs: weights, optimiser and temporaries.
The exit status is 1 if a loss does not fall.
"""

from functools import partial

import peft
import qwen3
import torch
from harness import DEVICE, begin, conclude
from meters import GIB, in_turns, peak_bytes, wall_milliseconds

import turnout

STOCK = "stock PEFT"
SIDES = {  # the experts' implementation, and their format
    STOCK: (qwen3.STOCK, None),
    "Turnout, bf16": ("turnout", None),
    "Turnout, MXFP4": ("turnout", "mxfp4"),
    "Turnout, INT4": ("turnout", "int4"),
}
TOKENS, RANK, ROUNDS, REPEATS = 4096, 16, 5, 2


class Tuning:
    def __init__(self, side: str, ids: torch.Tensor) -> None:
        lora = peft.LoraConfig(
            r=RANK,
            lora_alpha=RANK,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
        model = qwen3.build(*SIDES[side])
        with DEVICE:
            self.model, self.ids = peft.get_peft_model(model, lora).train(), ids
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
        self.losses: list[torch.Tensor] = []

    def step(self) -> None:
        loss = self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())

    def held_bytes(self) -> int:
        """The other sides' models are in memory too, and are not counted."""
        states = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return sum(each.nbytes for each in (*self.model.parameters(), *self.model.buffers(), *states))


def main() -> None:
    begin()
    ids = torch.randint(qwen3.SIZES["vocab_size"], (1, TOKENS), generator=torch.Generator().manual_seed(0))
    sides = {side: Tuning(side, ids.to(DEVICE)) for side in SIDES}
    for side, each in sides.items():
        if side != STOCK:
            turnout.warmup(each.model, max_tokens=TOKENS)
        each.step()
    times = in_turns({side: partial(wall_milliseconds, each.step, REPEATS) for side, each in sides.items()}, ROUNDS)
    peaks = {side: each.held_bytes() + peak_bytes(each.step) for side, each in sides.items()}

    print(f"{TOKENS} tokens, PEFT {peft.__version__}")
    print(f"{'':<16}{'ms':>8}{'speed-up':>10}{'peak GiB':>10}{'of stock':>10}{'first loss':>12}{'last loss':>11}")
    for side, each in sides.items():
        speed = f"{times[side]:>8.1f}{times[STOCK] / times[side]:>10.2f}"
        memory = f"{peaks[side] / GIB:>10.2f}{peaks[side] / peaks[STOCK]:>10.2f}"
        print(f"{side:<16}{speed}{memory}{each.losses[0].item():>12.3f}{each.losses[-1].item():>11.3f}")
    conclude([bool(each.losses[-1] < each.losses[0]) for each in sides.values()])


if __name__ == "__main__":
    main()
