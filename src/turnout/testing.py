"""Seeded random layers, and the comparison of a result with the oracle's, row by row."""

from typing import Any

import torch

from .errors import bad_value, check_choice
from .formats import DENSE, FORMATS, STORED, fp8_block
from .weights import Experts, Weight, from_parts

__all__ = [
    "assert_rows_close",
    "error_limit",
    "random_experts",
    "random_fp8_rows",
    "random_rows",
    "random_weight",
    "row_errors",
]

Device = torch.device | str


def random_rows(
    rows: int, columns: int, *, dtype: torch.dtype = torch.bfloat16, device: Device = "cpu", seed: int = 0
) -> torch.Tensor:
    """Standard normal values, to serve as hidden states or logits."""
    return torch.empty(rows, columns, device=device).normal_(generator=_generator(device, seed)).to(dtype)


def random_fp8_rows(
    rows: int, columns: int, *, device: Device = "cpu", seed: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` and `x_scale` for values of about unit size. The scales differ, so that reading the wrong one shows."""
    like = torch.empty((), device=device).expand(1, rows, columns)
    parts = fp8_block.random(like, (1, 128), _generator(device, seed), size=1.0)
    assert parts.scale is not None
    return parts.data[0], parts.scale[0]


def random_weight(
    experts: int,
    outputs: int,
    inputs: int,
    *,
    format: str = DENSE,
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = False,
    block: tuple[Any, Any] | None = None,
    device: Device = "cpu",
    seed: int = 0,
) -> Weight:
    """A weight that turns unit inputs into outputs of about unit size. `dtype` is that of dense values and the bias."""
    check_choice("format", format, STORED)
    generator, like = _generator(device, seed), torch.empty((), dtype=dtype, device=device)
    parts = STORED[format].random(like.expand(experts, outputs, inputs), block, generator)
    biases = like.new_empty(experts, outputs).normal_(0, 0.5, generator=generator) if bias else None
    return from_parts(parts, format, bias=biases)


def random_experts(
    experts: int,
    hidden_size: int,
    intermediate_size: int,
    *,
    format: str = DENSE,
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = False,
    block: tuple[Any, Any] | None = None,
    layout: str = "gate_up",
    device: Device = "cpu",
    seed: int = 0,
    **options: Any,
) -> Experts:
    """`layout` may also be "pair", for separate gate and up weights. `options` are passed on to `Experts`."""

    def weight(number: int, outputs: int, inputs: int) -> Weight:
        kind: dict[str, Any] = {"format": format, "dtype": dtype, "bias": bias, "block": block, "device": device}
        return random_weight(experts, outputs, inputs, seed=3 * seed + number + 1000, **kind)

    down = weight(0, hidden_size, intermediate_size)
    if layout == "pair":
        pair = weight(1, intermediate_size, hidden_size), weight(2, intermediate_size, hidden_size)
        return Experts(pair, down, **options)
    rows = intermediate_size if layout == "up" else 2 * intermediate_size
    return Experts(weight(1, rows, hidden_size), down, layout=layout, **options)


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's relative L2 error. It is inf for a row that holds a NaN, or that should be zero and is not."""
    if actual.shape != expected.shape:
        raise bad_value("actual", f"shape {list(expected.shape)}", list(actual.shape))
    expected = expected.double()
    distance = (actual.double() - expected).norm(dim=-1)
    errors = (distance / expected.norm(dim=-1)).where(distance != 0, 0)
    return errors.where(~errors.isnan(), torch.inf)


def error_limit(weights: Experts | Weight, *, precision: str = "fast") -> float:
    """The most that a row may be off: 8% where activations may be rounded to FP8, and otherwise 1%."""
    if isinstance(weights, Weight):
        return 0.08 if precision in FORMATS[weights.format].FP8_PRECISIONS else 0.01
    return max(error_limit(part.down, precision=precision) for part in (weights, weights.shared) if part is not None)


def assert_rows_close(actual: torch.Tensor, expected: torch.Tensor, *, limit: float = 0.01) -> None:
    """Fails if any row's error is over `limit`. A row that should be zero must be exactly zero."""
    errors = row_errors(actual, expected)
    wrong = (errors > limit).nonzero().flatten().tolist()
    if wrong:
        worst = f"row {int(errors.argmax())} by {float(errors.max()):.2%}"
        raise AssertionError(f"{len(wrong)} of {len(errors)} rows are off by over {limit:.2%}, {worst}: {wrong[:16]}")


def _generator(device: Device, seed: int) -> torch.Generator | None:
    return None if torch.device(device).type == "meta" else torch.Generator(device).manual_seed(seed)
