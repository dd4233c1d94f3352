"""Finds out which of our activations and gate layouts an experts module has, by running its own code on a grid.

transformers states an activation only as a method. The answer is a function of that method and of the module's plain
attributes, so it is cached on those, and `torch.compile` can work it out while tracing and guard on them.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ...activations import NAMES, Activation
from ...backends.torch.activations import activate
from ...nn.members import children_of

Settings = tuple[tuple[str, Any], ...]
GateForm = tuple[str, str, float | None, str, float | None]  # the layout, then the fields of an Activation

_TOLERANCE = 1e-6  # lets a model work in fp32, yet tells GELU from its tanh form


def identify(module: Any) -> GateForm | None:
    """The layout and the activation, or None if none of ours is the same function."""
    if "_apply_gate" in module.__dict__:  # replaced on this one module, where the probe would not see it
        return None
    act_fn: Any = children_of(module).get("act_fn")
    if act_fn is None:
        act_fn, act_settings = module.__dict__.get("act_fn"), None
    else:
        act_fn, act_settings = type(act_fn), _settings(act_fn, type(act_fn).forward)
    apply_gate = type(module)._apply_gate if module.has_gate else None
    return _search_once(apply_gate, _settings(module, apply_gate) if apply_gate else (), act_fn, act_settings)


def activation_of(gate: GateForm) -> Activation:
    return Activation(gate[1], limit=gate[2], clamp=gate[3], alpha=gate[4])


def activation_names(module: Any) -> tuple[str, ...]:
    """Of the attributes that `identify` goes by."""
    return "act_fn", "_apply_gate", *(name for name, _ in _settings(module, type(module)._apply_gate))


def _settings(module: torch.nn.Module, method: Any) -> Settings:
    """The plain attributes that the method names."""
    settings: list[tuple[str, Any]] = []
    attributes = module.__dict__
    for name in _names_in(method):
        if name not in attributes:
            continue
        value = attributes[name]
        if isinstance(value, int | float):
            settings.append((name, guard_scalar(value)))  # torch.compile may have made it a symbol
        elif value is None or isinstance(value, str):
            settings.append((name, value))
    return tuple(settings)


@torch.compiler.assume_constant_result
def _names_in(method: Any) -> tuple[str, ...]:
    return method.__code__.co_names


@torch.compiler.assume_constant_result
def _search_once(*description: Any) -> GateForm | None:
    return _search_unseen(*description)


class _StandIn(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # not an AttributeError, which a default could swallow


@lru_cache(maxsize=256)
def _search_unseen(*description: Any) -> GateForm | None:
    """In a thread of its own, which the caller's tracer or dispatch mode does not reach."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_search, *description).result()


def _search(apply_gate: Any, settings: Settings, act_fn: Any, act_settings: Settings | None) -> GateForm | None:
    """`apply_gate` is None for experts without a gate. With `act_settings`, `act_fn` is a module's class."""
    magnitudes = torch.logspace(-2, 5, 64, dtype=torch.float64, device="cpu")
    values = torch.cat((-magnitudes, magnitudes))
    gate, up = torch.meshgrid(values, values, indexing="ij")
    try:
        if act_settings is not None:
            act_fn = act_fn()
            vars(act_fn).update(act_settings)
            act_fn = act_fn.forward  # torch.fx replaces every module's __call__, in all threads
        if apply_gate is not None:
            stand_in = _StandIn(**dict(settings), act_fn=act_fn)
            rows = {"gate_up": torch.cat((gate, up), 1), "interleaved": torch.stack((gate, up), 2).flatten(1)}
            results = {layout: apply_gate(stand_in, gate_up) for layout, gate_up in rows.items()}
        else:
            results = {"up": act_fn(up.clone())}
    except (LookupError, TypeError, RuntimeError):  # it needs more than plain attributes, as none of ours does
        return None

    for activation, (layout, theirs) in product(_candidates(settings), results.items()):
        ours = activate(None if layout == "up" else gate, up, activation)
        if theirs.shape == ours.shape and ((theirs - ours).abs() <= _TOLERANCE * (ours.abs() + up.abs())).all():
            return layout, activation.name, activation.limit, activation.clamp, activation.alpha
    return None


def _candidates(settings: Settings) -> Iterator[Activation]:
    """A limit or a slope may be any number that the module holds, whatever it is called."""
    numbers = [value for _, value in settings if type(value) in (int, float) and 0 < value < torch.inf]
    for name in NAMES:
        for alpha in numbers if name == "gpt_oss" else (None,):
            if alpha is None:
                yield Activation(name)
            for clamp, limit in product(("before", "after"), numbers):
                yield Activation(name, limit=limit, clamp=clamp, alpha=alpha)
