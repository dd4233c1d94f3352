"""Finds out which of our activations and gate layouts an experts module has, by running its own code on a grid.

transformers states an activation only as a method. The answer is a function of that method and of the module's plain
attributes, so it is cached on those, and `torch.compile` can work it out while tracing and guard on them.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch

from ...activations import NAMES, Activation
from ...backends.torch.activations import activate

Settings = tuple[tuple[str, Any], ...]
Gate = tuple[str, str, float | None, str, float | None]  # the layout, then the fields of an Activation

_PLAIN = (bool, int, float, str, type(None))
_TOLERANCE = 1e-6  # lets a model work in fp32, yet tells GELU from its tanh form


def identify(module: torch.nn.Module) -> tuple[str, Activation] | None:
    """The layout and the activation, or None if none of ours is the same function."""
    if "_apply_gate" in module.__dict__:  # replaced on this one module, where the probe would not see it
        return None
    act_fn: Any = module._modules.get("act_fn")
    if act_fn is None:
        act_fn, act_settings = module.__dict__.get("act_fn"), None
    else:
        act_fn, act_settings = type(act_fn), _settings(act_fn)
    found = _search_once(type(module)._apply_gate, _settings(module), act_fn, act_settings)  # type: ignore[attr-defined]
    return found and (found[0], Activation(found[1], limit=found[2], clamp=found[3], alpha=found[4]))


def _settings(module: torch.nn.Module) -> Settings:
    return tuple([item for item in module.__dict__.items() if type(item[1]) in _PLAIN and item[0][0] != "_"])


@torch.compiler.assume_constant_result
def _search_once(*description: Any) -> Gate | None:
    return _search(*description)


@lru_cache(maxsize=256)
def _search(apply_gate: Callable[..., Any], settings: Settings, act_fn: Any, act_settings: Settings | None) -> Gate | None:
    magnitudes = torch.logspace(-2, 5, 64, dtype=torch.float64, device="cpu")
    values = torch.cat((-magnitudes, magnitudes))
    gate, up = torch.meshgrid(values, values, indexing="ij")
    stand_in = SimpleNamespace(**dict(settings), act_fn=act_fn)
    try:
        if act_settings is not None:
            stand_in.act_fn = act_fn()
            vars(stand_in.act_fn).update(act_settings)
        if stand_in.has_gate:
            rows = {"gate_up": torch.cat((gate, up), 1), "interleaved": torch.stack((gate, up), 2).flatten(1)}
            results = {layout: apply_gate(stand_in, gate_up) for layout, gate_up in rows.items()}
        else:
            results = {"up": stand_in.act_fn(up.clone())}
    except (AttributeError, TypeError, RuntimeError):  # it needs more than plain attributes, as none of ours does
        return None

    for activation, (layout, theirs) in product(_candidates(settings, stand_in.has_gate), results.items()):
        ours = activate(gate if stand_in.has_gate else None, up, activation)
        if theirs.shape == ours.shape and ((theirs - ours).abs() <= _TOLERANCE * (ours.abs() + up.abs())).all():
            return layout, activation.name, activation.limit, activation.clamp, activation.alpha
    return None


def _candidates(settings: Settings, has_gate: bool) -> Iterator[Activation]:
    """A limit or a slope may be any number that the module holds, whatever it is called."""
    numbers = [value for _, value in settings if has_gate and type(value) in (int, float) and 0 < value < torch.inf]
    for name in NAMES:
        for alpha in numbers if name == "gpt_oss" else (None,):
            if alpha is None:
                yield Activation(name)
            for clamp, limit in product(("before", "after"), numbers):
                yield Activation(name, limit=limit, clamp=clamp, alpha=alpha)
