"""Argument checks. Every message names the argument, what was expected and what came."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import torch


def bad_value(name: str, expected: str, got: object) -> ValueError:
    return ValueError(f"{name}: expected {expected}, got {got}")


def bad_type(name: str, expected: str, got: object) -> TypeError:
    return TypeError(f"{name}: expected {expected}, got {got}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise bad_type(name, f"{'an' if kind.__name__[0] in 'AEIOU' else 'a'} {kind.__name__}", type(value).__name__)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise bad_value(name, "one of " + ", ".join(map(repr, choices)), repr(value))


def is_switched_on(variable: str, default: str = "0") -> bool:
    """By the environment, in which an empty value counts as none."""
    setting = os.environ.get(variable) or default
    check_choice(variable, setting, ("0", "1"))
    return setting == "1"


def check_int(name: str, value: object, low: int, high: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise bad_type(name, "an int", repr(value))
    if value < low or (high is not None and value > high):
        raise bad_value(name, f"at least {low}" if high is None else f"{low} to {high}", value)


def check_tensor(
    name: str,
    tensor: object,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """A string in `shape` names a size that may be anything."""
    if not isinstance(tensor, torch.Tensor):
        raise bad_type(name, "a tensor", type(tensor).__name__)
    if tensor.dtype not in dtypes:
        raise bad_type(name, "dtype " + " or ".join(map(str, dtypes)), tensor.dtype)
    if not _fits(tensor.shape, shape):
        raise bad_value(name, f"shape [{', '.join(map(str, shape))}]", list(tensor.shape))
    if device is not None and tensor.device != device:
        raise bad_value(name, f"device {device}", tensor.device)


def _fits(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(actual) != len(shape):
        return False
    for size, wanted in zip(actual, shape):  # noqa: B905, SIM110 - runs on every call, and this form is the fastest
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True


def plain(value: Any) -> Any:
    """A NumPy float or a member of an enum as the built-in that it derives from, which is all that kernels take."""
    if isinstance(value, str):
        return value if value.__class__ is str else str.__str__(value)  # torch.compile cannot guard on type() here
    if torch.compiler.is_compiling() or isinstance(value, bool):  # a number may be symbolic
        return value
    if isinstance(value, int):
        return int(value)
    return float(value) if isinstance(value, float) else value
