"""A module's own members by name, None included. The public iterators cost microseconds, on every call of a layer."""

from collections.abc import Mapping

import torch


def parameters_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._parameters


def buffers_of(module: torch.nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def children_of(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    return module._modules
