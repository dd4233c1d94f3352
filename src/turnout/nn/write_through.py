"""A prepared tensor in checkpoint layout. It is a copy, but what is written to it reaches the prepared weights."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Origin(NamedTuple):
    whole: torch.Tensor
    read: Callable[[], torch.Tensor]  # what the weights now hold
    write: Callable[[torch.Tensor], None]


class WriteThrough(torch.Tensor):
    """Its views are of this class too. Any other result, a copy or a pickle of it is a plain tensor."""

    _plain: torch.Tensor
    _origin: Origin

    def __new__(cls, data: torch.Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes a parameter of a state dict's tensor, and then another by calling that one's class."""
        return torch.nn.Parameter(unwrapped(data), requires_grad)

    @staticmethod
    def of(tensor: torch.Tensor, origin: Origin) -> torch.Tensor:
        result = torch.Tensor._make_subclass(WriteThrough, tensor)
        result._plain, result._origin = tensor, origin
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        written = list(_origins(_written(func, args, kwargs)))
        for origin in written:
            origin.whole.copy_(origin.read())  # or the rest of an old copy would be written back too
        result = func(*unwrapped(args), **{key: unwrapped(value) for key, value in kwargs.items()})
        if written and func.namespace == "c10d":
            result = (*result[:-1], _finished(result[-1])) if isinstance(result, tuple) else _finished(result)
        for origin in written:
            origin.write(origin.whole)
        return _tracked(result, list(_origins(args[:1])))

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        self.copy_(tensor)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain.numpy(force=force)
        array.flags.writeable = False  # such a write would go unseen
        return array

    def tolist(self) -> Any:
        return self._plain.tolist()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._plain.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain.__reduce_ex__(protocol)


def unwrapped(value: Any) -> Any:
    """With a plain tensor in the place of each `WriteThrough`."""
    if isinstance(value, WriteThrough):
        return value._plain
    return type(value)(map(unwrapped, value)) if type(value) in (list, tuple) else value


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """A collective's schema marks nothing as written, but its name does, for its first argument."""
    schema = func._schema
    if func.namespace == "c10d":
        return list(args[:1]) if schema.name.endswith("_") else []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]


def _finished(work: Any) -> Any:
    """Waits for a collective, and gives the caller another handle, as a second wait for gloo's `recv` never ends."""
    torch.distributed.Work.unbox(work).wait()
    future = torch.futures.Future[Any]()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def _origins(value: Any) -> Iterator[Origin]:
    if isinstance(value, WriteThrough):
        yield value._origin
    for each in value if isinstance(value, list | tuple) else ():
        yield from _origins(each)


def _tracked(result: Any, origins: list[Origin]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_tracked(each, origins) for each in result)
    for origin in origins if type(result) is torch.Tensor and result.layout == torch.strided else ():
        if result.untyped_storage() is origin.whole.untyped_storage():
            return WriteThrough.of(result, origin)
    return result
