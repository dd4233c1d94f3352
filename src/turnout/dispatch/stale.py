"""Records are checked when they are built, but `Module.to` and `tensor.data = ...` change a tensor under one."""

from dataclasses import replace
from typing import Any

import torch

from ..errors import check_tensor
from ..weights import Experts, Weight, projections

_MOST_REMEMBERED = 4096
_valid: set[tuple[Any, ...]] = set()  # all that the checks look at; no tensor and no address


def check_still_valid(record: Experts | Weight) -> None:
    """Builds the record again, unless one like it has passed. Under `torch.compile`, the op does this as it runs."""
    if torch.compiler.is_compiling():
        return
    description = tuple(_describe(record))
    try:
        if description in _valid:
            return
    except TypeError:  # a tracer's symbolic sizes have no hash
        return
    try:
        _rebuild(record)
    except (TypeError, ValueError) as error:
        name = "weight" if isinstance(record, Weight) else "experts"
        raise type(error)(f"{name}: a tensor was cast, moved or resized after it was wrapped ({error})") from error
    if len(_valid) >= _MOST_REMEMBERED:
        _valid.clear()
    _valid.add(description)


def _describe(record: Experts | Weight) -> list[Any]:
    if isinstance(record, Weight):
        found: list[Any] = [record.format, record.block]
        for name, tensor in record.tensors().items():
            found += name, tensor.dtype, tensor.device, tensor.shape, tensor.stride()
        return found
    placement = record.placement
    found = [record.layout, placement and (placement.total, placement.offset)]
    for table in record.activation_table, placement and placement.map:
        found += (None,) if table is None else (table.dtype, table.device, table.shape, table.stride())
    for weight in projections(record):
        found += _describe(weight)
    return found if record.shared is None else found + _describe(record.shared)


def _rebuild(record: Experts | Weight) -> None:
    if isinstance(record, Weight):
        rebuilt = replace(record).tensors()
        for name, tensor in record.tensors().items():  # building may take views, which kernels would not get
            check_tensor(name, tensor, rebuilt[name].shape, (rebuilt[name].dtype,))
        return
    for part in (*projections(record), *filter(None, [record.shared])):
        _rebuild(part)
    replace(record, placement=record.placement and replace(record.placement))
