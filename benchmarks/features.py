"""What each feature costs per FLOP against the nearest plain case, on a layer like Qwen3-30B's.

The exit status is 1 if a case is wrong, is over its limit, or does not run on the Hopper backend.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from harness import DEVICE, META, Graph, attempt, begin, capture, conclude, sample
from layers import QWEN3
from meters import cold_microseconds
from precompile import compiling

import turnout
from turnout import Activation, reference, testing
from turnout.dispatch.calls import Call
from turnout.dryrun.meta import describe

EXPERTS, ROUTER, TOKENS = QWEN3.experts, QWEN3.router, (64, 4096)
Arguments = dict[str, Any]


class Case(NamedTuple):
    format: str
    hidden: int = QWEN3.hidden
    intermediate: int = QWEN3.intermediate
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    activation: Activation = Activation("silu")
    fp8_input: bool = False
    precision: str = "fast"

    def arguments(self, device: torch.device) -> dict[int, Arguments]:
        """Those of `moe` and of the oracle, for each token count. All cases have the same logits."""
        kind: Arguments = {"format": self.format, "dtype": self.dtype, "bias": self.bias, "activation": self.activation}
        experts = testing.random_experts(EXPERTS, self.hidden, self.intermediate, device=device, **kind)
        found = {}
        for tokens in TOKENS:
            x, x_scale = testing.random_rows(tokens, self.hidden, dtype=self.dtype, device=device), None
            if self.fp8_input:
                x, x_scale = testing.random_fp8_rows(tokens, self.hidden, device=device)
            logits = testing.random_rows(tokens, EXPERTS, dtype=torch.float32, device=device, seed=1)
            found[tokens] = {"x": x, "x_scale": x_scale, "logits": logits, "router": ROUTER, "experts": experts}
        return found


class Feature(NamedTuple):
    name: str
    case: Case
    plain: Case
    limit: float = 1.25


class Checked(NamedTuple):
    graph: Graph
    backend: str
    error: float  # of the worst row
    right: bool


def features() -> list[Feature]:
    found = []
    for name, plain in (("bf16", Case("dense")), ("FP8", Case("fp8_block"))):
        changes: dict[str, tuple[Arguments, Arguments]] = {
            "I 704 against 768": ({"intermediate": 704}, {}),
            "I 1856 against 1792": ({"intermediate": 1856}, {"intermediate": 1792}),
            "H, I 2880 against 2816": ({"hidden": 2880, "intermediate": 2880}, {"hidden": 2816, "intermediate": 2816}),
            "fp16": ({"dtype": torch.float16}, {}),
            "biases": ({"bias": True}, {}),
            "clamped silu": ({"activation": Activation("silu", limit=10)}, {}),
            **{each: ({"activation": Activation(each)}, {}) for each in ("gelu_tanh", "relu2", "gpt_oss")},
        }
        for change, (special, nearest) in changes.items():
            found.append(Feature(f"{name}: {change}", plain._replace(**special), plain._replace(**nearest)))
    for name, plain in (("bf16", Case("fp8_block")), ("FP8", Case("fp8_block", fp8_input=True))):
        found.append(Feature(f"FP8: high, {name} x", plain._replace(precision="high"), plain, limit=2.0))
    return found


def cases() -> list[Case]:
    return list(dict.fromkeys(case for feature in features() for case in (feature.plain, feature.case)))


def calls() -> list[Call]:
    return [
        describe(turnout.moe, **arguments, precision=case.precision)
        for case in cases()
        for arguments in case.arguments(META).values()
    ]


def oracle(arguments: Arguments) -> torch.Tensor:
    rows = sample(len(arguments["x"]))
    return reference.moe(**{name: each[rows] if torch.is_tensor(each) else each for name, each in arguments.items()})


def checked(case: Case, arguments: Arguments, expected: torch.Tensor) -> Checked:
    graph = capture(partial(turnout.moe, **arguments, precision=case.precision))
    error = float(graph.errors(sample(len(graph.out)), expected).max())
    limit = testing.error_limit(arguments["experts"], precision=case.precision)
    return Checked(graph, turnout.explain(**arguments, precision=case.precision).backend, error, error <= limit)


def compare(feature: Feature, tokens: int, special: Checked, plain: Checked) -> bool:
    us = cold_microseconds({"special": special.graph, "plain": plain.graph})
    work = feature.case.hidden * feature.case.intermediate / (feature.plain.hidden * feature.plain.intermediate)
    cost = us["special"] / us["plain"] / work
    faults = {
        "WRONG": not (special.right and plain.right),
        "OVER THE LIMIT": cost > feature.limit,
        "NOT HOPPER": {special.backend, plain.backend} != {"hopper"},
    }
    print(
        f"{feature.name:<29}{tokens:>7}{special.backend:>9}{us['special']:>9.1f}{us['plain']:>10.1f}"
        f"{cost:>6.2f}{feature.limit:>7.2f}{special.error:>11.2%}",
        *(fault for fault, found in faults.items() if found),
    )
    return not any(faults.values())


@torch.inference_mode()
def main() -> None:
    begin()
    with compiling(calls):
        inputs = {case: case.arguments(DEVICE) for case in cases()}
        expected = {(case, tokens): oracle(inputs[case][tokens]) for case in inputs for tokens in TOKENS}

    def check(feature: Feature, tokens: int) -> bool:
        pair = (checked(case, inputs[case][tokens], expected[case, tokens]) for case in (feature.case, feature.plain))
        return compare(feature, tokens, *pair)

    print(
        f"{'feature':<29}{'tokens':>7}{'backend':>9}{'us':>9}{'plain us':>10}{'cost':>6}{'limit':>7}{'worst row':>11}"
    )
    conclude([attempt(check, feature, tokens) for feature in features() for tokens in TOKENS])


if __name__ == "__main__":
    main()
