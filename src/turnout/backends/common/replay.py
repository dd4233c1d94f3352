"""Spares the host from working out the same launches again and again.

What a backend launches follows from the outline of its arguments. So it is run once on stand-ins, and the launches are
kept as a script. A script holds no tensor and no address, and serves every layer of the same shape, at every token
count for which its guards hold.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from ...device import gpu_of
from ...stale import check_records
from ...tracing import is_observed
from .launch import is_recording
from .outline import ALIGNMENT, CallOutline, flatten
from .symbolic import Guards

Result = TypeVar("Result")

_LOW_ADDRESS = 2**40  # a tensor without memory gives its offset for an address, and real ones are seldom this low
_MOST_SCRIPTS, _MOST_FOR_A_KEY = 4096, 64


class _Library:
    """For each key, the scripts so far, and a function of the sizes that tries their guards in turn."""

    def __init__(self) -> None:
        self.choosers: dict[Any, Callable[..., Any]] = {}
        self.scripts: dict[Any, list[tuple[str, Any]]] = {}
        self.count, self.lock = 0, threading.Lock()

    def find(self, key: Any, sizes: list[int]) -> Any:
        choose = self.choosers.get(key)
        return choose and choose(*sizes)

    def add(self, key: Any, sizes: list[int], script: Any, guards: Guards) -> None:
        with self.lock:
            if self.count == _MOST_SCRIPTS:
                self.choosers, self.scripts, self.count = {}, {}, 0
            condition = " and ".join(f"{source} == {answer}" for source, answer in guards.items()) or "True"
            known = self.scripts[key] = [*self.scripts.get(key, ())[-_MOST_FOR_A_KEY:], (condition, script)]
            cases = "".join(f"known[{at}][1] if {each} else " for at, (each, _) in enumerate(known))
            names = ", ".join(f"n{number}" for number in range(len(sizes)))
            self.choosers[key] = eval(f"lambda {names}: {cases}None", {"known": known})
            self.count += 1


_LIBRARY = _Library()


def replay(function: Callable[..., Result], /, *args: Any) -> Result:
    """`function(*args)`, on the current device.

    The function may allocate empty tensors, take views and call `launch`, and must do nothing else with a tensor.
    Its arguments are tensors and plain values, in tuples and dataclasses. So is its result.
    """
    if is_recording():
        return function(*args)
    key: list[Any] = []
    sizes: list[int] = []
    tensors: list[torch.Tensor] = []
    flatten(args, key, sizes, tensors)
    device = tensors[0].device
    if (gpu := gpu_of(device)) is None:
        check_records(args)
        return function(*args)
    addresses = [tensor.data_ptr() for tensor in tensors]
    whole_key = function, tuple(key), tuple([address % ALIGNMENT for address in addresses])
    if (script := _LIBRARY.find(whole_key, sizes)) is None:
        from .script import write

        check_records(args)
        script, guards = write(function, CallOutline(whole_key[1], tuple(sizes), whole_key[2]), device, gpu)
        _LIBRARY.add(whole_key, sizes, script, guards)
    return _run(script, tensors, addresses, sizes)


def find_script(function: Callable[..., Result], call: tuple[Any, ...]) -> Callable[[], Result] | None:
    """`replay(function, call, gpu)`, if its script exists and nothing needs to see the call, which is unchecked."""
    if not _LIBRARY.choosers or is_recording():
        return None
    key: list[Any] = []
    sizes: list[int] = []
    tensors: list[torch.Tensor] = []
    try:
        flatten((call,), key, sizes, tensors)
        device = tensors[0].device
    except (TypeError, LookupError, RuntimeError, AttributeError):
        return None
    if is_observed(tensors) or (torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])):
        return None
    if (gpu := gpu_of(device)) is None or device.index != torch.cuda.current_device():
        return None
    key.insert(-1, gpu)
    addresses = [tensor.data_ptr() for tensor in tensors]
    script = _LIBRARY.find((function, tuple(key), tuple([address % ALIGNMENT for address in addresses])), sizes)
    return script and partial(_run, script, tensors, addresses, sizes)


def _run(script: Any, tensors: list[torch.Tensor], addresses: list[int], sizes: list[int]) -> Any:
    """A kernel that followed a null address would end the CUDA context."""
    if min(addresses) < _LOW_ADDRESS:
        for tensor in tensors:
            if tensor.numel() and tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize):
                raise ValueError(
                    f"The {tensor.dtype} {type(tensor).__name__} of shape {list(tensor.shape)} has no memory of its "
                    "own. Pass a DTensor's local tensor, and use sharded parameters only while they are gathered."
                )
    return script(tensors, addresses, sizes)
