"""Writes down, as a Python function, what some code allocates and launches.

def script(tensors, addresses, sizes):
    n0, n1, = sizes
    result0 = empty_strided((n0, 2048, ), (2048, 1, ), dtype=constants[0], device=device)
    ...
    constants[2]((n0 * 2), 1, 1, stream, ..., addresses[0] + 0, scratch + start1 + 0, ...)
    return result0
"""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from triton.language import constexpr
from triton.runtime import driver

from ...device import Gpu
from ...strides import last_offset
from .launch import Launch, record
from .outline import ALIGNMENT, CallOutline
from .symbolic import Guards, Symbol, SymbolicTensor, source_of

Script = Callable[[list[torch.Tensor], list[int], list[int]], Any]

_SPACING = 256  # of the buffers within the scratch


def write(function: Callable[..., Any], outline: CallOutline, device: torch.device, gpu: Gpu) -> tuple[Script, Guards]:
    """The script does what `function` would, for all sizes at which the guards hold."""
    guards: Guards = {}
    args, tensors = outline.on_meta(guards)
    with record() as launches:
        returned = function(*args)
    writer = _Writer(tensors, gpu)
    result = writer.result(returned)
    slowest_first = sorted(enumerate(launches), key=lambda each: -each[1].effort)  # the background compiles the rest
    calls = {number: writer.launch(each) for number, each in slowest_first}
    lines = [
        "[" + ", ".join(f"n{number}" for number in range(len(outline.sizes))) + "] = sizes",
        *writer.lines,
        *writer.allocate_scratch(),
        "stream = current_stream(device.index)",
        *(calls[number] for number in range(len(calls))),
        f"return {result}",
    ]
    scope: dict[str, Any] = _NAMES | {
        "constants": writer.constants,
        "device": device,
        "current_stream": driver.active.get_current_stream,
    }
    exec("\n    ".join(["def script(tensors, addresses, sizes):", *lines]), scope)
    return scope.pop("script"), guards


class _Writer:
    """Turns values into source. A tensor that is neither given nor returned gets a place in one scratch buffer."""

    def __init__(self, given: list[torch.Tensor], gpu: Gpu) -> None:
        self.given, self.gpu, self.buffers = given, gpu, 0
        self.lines: list[str] = ["start0 = 0"]
        self.constants: list[Any] = []
        # A meta tensor's address is its offset in its storage.
        self.places = {each.untyped_storage(): (f"addresses[{at}]", each.data_ptr()) for at, each in enumerate(given)}

    def constant(self, value: Any) -> str:
        if value is None or isinstance(value, Symbol) or type(value) is int:
            return source_of(value)
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"

    def result(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            given = [f"tensors[{at}]" for at, each in enumerate(self.given) if each is value]
            return given[0] if given else self._allocate(value)
        if type(value) is tuple:
            return _listed(map(self.result, value))
        if isinstance(value, tuple) or is_dataclass(value):
            members = value if isinstance(value, tuple) else vars(value).values()
            return self.constant(type(value)) + _listed(map(self.result, members))
        return self.constant(value)

    def _allocate(self, tensor: torch.Tensor) -> str:
        assert tensor.untyped_storage() not in self.places, "each result must be an allocation of its own"
        name = f"result{len(self.places)}"
        layout = ", ".join(_listed(map(source_of, each)) for each in (tensor.shape, tensor.stride()))
        self.lines.append(f"{name} = empty_strided({layout}, dtype={self.constant(tensor.dtype)}, device=device)")
        self.lines.append(f"{name}_address = {name}.data_ptr()")
        self.places[tensor.untyped_storage()] = f"{name}_address", tensor.data_ptr()
        return name

    def launch(self, launch: Launch) -> str:
        """Calls the kernel's launcher as Inductor does, without the hooks for Triton's own profiler."""
        args = tuple(map(_example, launch.args, launch.kernel.params))
        kernel = launch._replace(programs=1, args=args).load(self.gpu.capability)
        run = partial(kernel.run)
        vars(run)["kernel"] = kernel  # newer Tritons unload the code once nothing refers to the kernel
        rest = map(self._argument, (kernel.function, kernel.packed_metadata, None, None, None, *launch.args))
        return f"{self.constant(run)}({source_of(launch.programs)}, 1, 1, stream, {', '.join(rest)})"

    def _argument(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._address(value)
        if isinstance(value, tuple):
            return _listed(map(self._argument, value))
        if hasattr(value, "block_shape"):
            assert not isinstance(value.base, SymbolicTensor), "a descriptor keeps its sizes"
            return f"rebased({self.constant(value)}, {self._address(value.base)})"
        return self.constant(_example(value) if isinstance(value, constexpr) else value)

    def _address(self, tensor: torch.Tensor) -> str:
        storage = tensor.untyped_storage()
        if storage not in self.places:
            size: Any = storage.nbytes()
            if isinstance(tensor, SymbolicTensor):
                whole = tensor if tensor.owner is None else tensor.owner
                size = (last_offset(whole.shape, whole.stride()) + 1) * whole.itemsize
            start, self.buffers = f"start{self.buffers}", self.buffers + 1
            self.lines.append(f"start{self.buffers} = {start} + ({source_of(size)} + {_SPACING - 1} & -{_SPACING})")
            self.places[storage] = f"scratch + {start}", 0
        place, offset = self.places[storage]
        return place if tensor.data_ptr() == offset else f"{place} + {tensor.data_ptr() - offset}"

    def allocate_scratch(self) -> list[str]:
        lines = [f"buffer = empty(start{self.buffers}, dtype=uint8, device=device)", "scratch = buffer.data_ptr()"]
        return lines if self.buffers else []


def _listed(sources: Any) -> str:
    return "(" + "".join(f"{each}, " for each in sources) + ")"


def _example(value: Any, parameter: Any = None) -> Any:
    """An argument as Triton takes it, with guards on all that Triton compiles a kernel for."""
    if isinstance(value, SymbolicTensor):
        return value.example
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_example, value))
    if isinstance(value, constexpr) and isinstance(value.value, Symbol):
        return constexpr(value.value.guard())
    if not isinstance(value, Symbol):
        return value
    if parameter is not None and parameter.is_constexpr:
        return value.guard()
    bool(value < 2**31)
    if parameter is None or not parameter.do_not_specialize:
        bool(value == 1), bool(value % ALIGNMENT)
    return value.value


class _Address(int):
    data_ptr = int.__int__


def _rebased(descriptor: Any, address: int) -> Any:
    """A TMA descriptor like the given one, for another address."""
    copy = object.__new__(type(descriptor))
    copy.__dict__.update(descriptor.__dict__, base=_Address(address))
    return copy


_NAMES: dict[str, Any] = {
    "empty": torch.empty,
    "empty_strided": torch.empty_strided,
    "uint8": torch.uint8,
    "rebased": _rebased,
}
