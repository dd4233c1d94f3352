"""Spares the host from working out the same launches again and again.

What a backend launches follows from the shapes, strides, dtypes and alignment of its tensors, and from its options.
So it is run once on stand-ins, and the launches are kept as a script with holes for the addresses. A script holds no
tensor and no address, and serves every layer of the same shape.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from triton.runtime import driver

from ...device import Gpu
from ...errors import plain
from ...stale import check_records
from ...strides import last_offset
from .launch import Launch, is_recording, record

Result = TypeVar("Result")

_ATOMS = frozenset((type(None), bool, int, float, str, torch.dtype, Gpu))
_ALIGNMENT = 16  # the most that Triton specialises on
_SPACING = 256  # of the buffers within the scratch
_LOW_ADDRESS = 2**40  # a tensor without memory gives its offset for an address, and real ones are seldom this low


class _Script(NamedTuple):
    """Addresses are numbered: the arguments' tensors, then the results, then the scratch."""

    results: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    assemble: Callable[[list[torch.Tensor]], Any]  # the return value, from the results
    scratch_bytes: int
    launches: list[tuple[Callable[..., None], Callable[[list[int]], tuple[Any, ...]]]]


def replay(function: Callable[..., Result], /, *args: Any) -> Result:
    """`function(*args)`, on the current device.

    The function may allocate empty tensors, take views and call `launch`, and must do nothing else with a tensor.
    Its arguments are tensors and plain values, in tuples and dataclasses. So is its result.
    """
    key: list[Any] = []
    tensors: list[torch.Tensor] = []
    _flatten(args, key, tensors)
    device = tensors[0].device
    if device.type != "cuda" or is_recording():
        check_records(args)
        return function(*args)
    if len({tensor.get_device() for tensor in tensors}) > 1:  # stand-ins are all on one
        check_records(args)
    addresses = [tensor.data_ptr() for tensor in tensors]
    if min(addresses) < _LOW_ADDRESS:
        _check_memory(tensors)
    script = _write(function, device.index, tuple(key), tuple([address % _ALIGNMENT for address in addresses]))

    results = [
        torch.empty_strided(size, strides, dtype=dtype, device=device) for size, strides, dtype in script.results
    ]
    addresses += [result.data_ptr() for result in results]
    if script.scratch_bytes:
        scratch = torch.empty(script.scratch_bytes, dtype=torch.uint8, device=device)
        addresses.append(scratch.data_ptr())
    stream = driver.active.get_current_stream(device.index)
    for run, arguments in script.launches:
        run(stream, *arguments(addresses))
    return script.assemble(results)


def _check_memory(tensors: list[torch.Tensor]) -> None:
    """A kernel that followed a null address would end the CUDA context."""
    for tensor in tensors:
        if tensor.numel() and tensor.data_ptr() in (0, tensor.storage_offset() * tensor.itemsize):
            raise ValueError(
                f"The {tensor.dtype} {type(tensor).__name__} of shape {list(tensor.shape)} has no memory of its own. "
                "Pass a DTensor's local tensor, and use sharded parameters only while they are gathered."
            )


def _flatten(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor]) -> None:
    for value in values:
        kind = type(value)
        if kind in _ATOMS:
            key.append(value)
        elif isinstance(value, torch.Tensor):
            key += torch.Tensor, value.dtype, value.shape, value.stride()
            tensors.append(value)
        elif isinstance(value, str | int | float):
            key.append(plain(value))
        else:
            key.append(kind)
            _flatten(value if isinstance(value, tuple) else value.__dict__.values(), key, tensors)
    key.append(...)


def _unflatten(key: Iterator[Any], tensor: Callable[..., torch.Tensor]) -> list[Any]:
    values: list[Any] = []
    while (entry := next(key)) is not ...:
        if entry is torch.Tensor:
            values.append(tensor(next(key), next(key), next(key)))
        elif not isinstance(entry, type):
            values.append(entry)
        elif issubclass(entry, tuple):
            values.append(tuple.__new__(entry, _unflatten(key, tensor)))
        else:
            built: Any = object.__new__(entry)  # it was checked when it was first built
            values.append(built)
            vars(built).update(zip([field.name for field in fields(built)], _unflatten(key, tensor), strict=True))
    return values


@lru_cache(maxsize=1024)
def _write(function: Callable[..., Any], device: int, key: tuple[Any, ...], misalignments: tuple[int, ...]) -> _Script:
    known: list[torch.Tensor] = []

    def stand_in(dtype: torch.dtype, size: torch.Size, strides: tuple[int, ...]) -> torch.Tensor:
        offset = misalignments[len(known)] // dtype.itemsize
        extent = offset + 1 + last_offset(size, strides)
        known.append(torch.empty(extent, dtype=dtype, device="meta").as_strided(size, strides, offset))
        return known[-1]

    args = tuple(_unflatten(iter(key), stand_in))
    check_records(args)
    with record() as launches:
        returned = function(*args)
    result_key: list[Any] = []
    results: list[torch.Tensor] = []
    _flatten([returned], result_key, results)

    def assemble(tensors: list[torch.Tensor]) -> Any:
        if not tensors:
            return returned
        remaining = iter(tensors)
        return _unflatten(iter(result_key), lambda *_: next(remaining))[0]

    places = _Places([*known, *results])
    steps = [_step(each, places) for each in launches]
    layouts = [(result.shape, result.stride(), result.dtype) for result in results]
    return _Script(layouts, assemble, places.scratch_bytes, steps)


class _Places:
    """Where a stand-in's data will lie: so many bytes from one of the numbered addresses."""

    def __init__(self, numbered: list[torch.Tensor]) -> None:
        self.starts = {each.untyped_storage(): (number, -each.data_ptr()) for number, each in enumerate(numbered)}
        assert len(self.starts) == len(numbered), "each result must be an allocation of its own"
        self.scratch, self.scratch_bytes = len(numbered), 0

    def of(self, tensor: torch.Tensor) -> str:
        storage = tensor.untyped_storage()
        if storage not in self.starts:
            self.starts[storage] = self.scratch, self.scratch_bytes
            self.scratch_bytes += -(-storage.nbytes() // _SPACING) * _SPACING
        number, start = self.starts[storage]
        return f"addresses[{number}] + {start + tensor.data_ptr()}"  # a meta tensor's is its offset in the storage


def _step(launch: Launch, places: _Places) -> tuple[Callable[..., None], Callable[[list[int]], tuple[Any, ...]]]:
    """Calls the kernel's launcher as Inductor does, without the hooks for Triton's own profiler."""
    kernel = launch.load()
    run = partial(kernel.run, launch.programs, 1, 1)
    vars(run)["kernel"] = kernel  # newer Tritons unload the code once nothing refers to the kernel
    return run, _with_holes((kernel.function, kernel.packed_metadata, None, None, None, *launch.args), places)


def _with_holes(args: tuple[Any, ...], places: _Places) -> Callable[[list[int]], tuple[Any, ...]]:
    """Compiles the arguments into one expression, since walking them on each call would cost more than the launch."""
    constants: list[Any] = []
    source = _source(args, places, constants)
    return eval(f"lambda addresses: {source}", {"constants": constants, "rebased": _rebased})


def _source(value: Any, places: _Places, constants: list[Any]) -> str:
    if isinstance(value, torch.Tensor):
        return places.of(value)
    if isinstance(value, tuple):
        return "(" + "".join(f"{_source(each, places, constants)}, " for each in value) + ")"
    if value is None or type(value) is int:
        return repr(value)
    constants.append(value)
    name = f"constants[{len(constants) - 1}]"
    return f"rebased({name}, {places.of(value.base)})" if hasattr(value, "block_shape") else name


class _Address(int):
    data_ptr = int.__int__


def _rebased(descriptor: Any, address: int) -> Any:
    """A TMA descriptor like the given one, for another address."""
    copy = object.__new__(type(descriptor))
    copy.__dict__.update(descriptor.__dict__, base=_Address(address))
    return copy
