"""The peak memory of `prepare`, the weights that it was given included.

The exit status is 1 if that is over twice the weights and 1 GiB, or if `unprepare` does not give them back.
"""

from functools import partial

import torch
from harness import DEVICE, attempt, begin, conclude
from meters import GIB, peak_bytes

import turnout
from turnout.cli.presets import PRESETS, random_layer

LAYERS = ("gpt-oss-20b", "deepseek-v4-flash")


def check(name: str) -> bool:
    experts = random_layer(PRESETS[name], DEVICE).experts
    size = sum(tensor.nbytes for tensor in experts.tensors())
    peak, limit = size + peak_bytes(partial(turnout.prepare, experts)), 2 * size + GIB
    prepared = turnout.prepare(experts)
    restored = turnout.unprepare(prepared)
    same = all(torch.equal(*pair) for pair in zip(restored.tensors(), experts.tensors(), strict=True))
    exact = same and restored.layout == experts.layout
    print(
        f"{name:<18}{prepared.down.format:>13}{size / GIB:>13.2f}{peak / GIB:>10.2f}{limit / GIB:>11.2f}"
        f"{'exact' if exact else 'WRONG':>11}",
        *["OVER THE LIMIT"] * (peak > limit),
    )
    return exact and peak <= limit


@torch.inference_mode()
def main() -> None:
    begin()
    print(f"{'layer':<18}{'format':>13}{'weights GiB':>13}{'peak GiB':>10}{'limit GiB':>11}{'unprepare':>11}")
    conclude([attempt(check, name) for name in LAYERS])


if __name__ == "__main__":
    main()
