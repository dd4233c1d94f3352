"""Records are checked when they are built, but `Module.to` and `tensor.data = ...` change a tensor under one."""

from dataclasses import replace

from .errors import check_tensor
from .weights import Experts, Weight, projections


def check_records(value: object) -> None:
    """Builds each `Experts` and `Weight` in nested tuples again. On a GPU this is done once for each launch script."""
    if isinstance(value, Experts | Weight):
        try:
            _rebuild(value)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            name = "weight" if isinstance(value, Weight) else "experts"
            raise type(error)(f"{name}: a tensor was cast, moved or resized after it was wrapped ({error})") from error
    elif isinstance(value, tuple):
        for each in value:
            check_records(each)


def _rebuild(record: Experts | Weight) -> None:
    if isinstance(record, Weight):
        rebuilt = replace(record).tensors()
        for name, tensor in record.tensors().items():  # building may take views, which kernels would not get
            check_tensor(name, tensor, rebuilt[name].shape, (rebuilt[name].dtype,))
        return
    for weight in projections(record):
        _rebuild(weight)
    if record.shared is not None:
        _rebuild(record.shared)
    replace(record, placement=record.placement and replace(record.placement))
