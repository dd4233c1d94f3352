"""Why a state dict's tensor cannot be loaded into the experts. None means that it can."""

from collections.abc import Mapping
from typing import Any

import torch

from ..formats import dense
from .distributed import is_sharded


def find_problem(tensor: Any, saved: torch.Tensor, is_exact: bool) -> str | None:
    """Copying would cast values to codes, or round scales, without a word."""
    if not isinstance(tensor, torch.Tensor):
        return f"expected a tensor, got {type(tensor).__name__}"
    if tensor.shape != saved.shape or not _converts(tensor, saved.dtype, is_exact):
        return f"expected {saved.dtype} {list(saved.shape)}, got {tensor.dtype} {list(tensor.shape)}"
    return None


def find_copy_problem(tensor: torch.Tensor, held: torch.Tensor) -> str | None:
    if tensor.is_meta != held.is_meta:
        return "is on the meta device" if tensor.is_meta else "cannot be copied to the meta device; pass assign=True"
    if tensor.layout != torch.strided:
        return f"expected a strided tensor, got {tensor.layout}"
    if is_sharded(tensor) != is_sharded(held):
        return "expected a DTensor, as these experts are sharded" if is_sharded(held) else "is sharded; gather it first"
    return None


def find_values_problem(tensor: Any, shape: tuple[int, ...], held: torch.Tensor) -> str | None:
    """For dense weights that are to be rounded into the codes that are `held`."""
    if not is_dense(tensor) or tensor.shape != shape:
        got = f"{tensor.dtype} {list(tensor.shape)}" if torch.is_tensor(tensor) else type(tensor).__name__
        return f"expected dense values of shape {list(shape)}, got {got}"
    if is_sharded(held) or held.is_meta or tensor.is_meta or tensor.layout != torch.strided:
        return "dense values are rounded only from strided memory, into experts that are in memory and not sharded"
    return None


def find_mismatch(stored: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """Between two records of what a module's tensors mean. Version 1 of the state dict has none."""
    if stored.get("layout", own["layout"]) != own["layout"]:
        return (
            f"the rows of gate and up were saved in layout {stored['layout']!r}, but these experts have "
            f"{own['layout']!r}. Load them into experts of that layout."
        )
    if stored.get("share", own["share"]) != own["share"]:
        return f"these tensors are {stored['share']}, but the module holds {own['share']}. Load this rank's own."
    return None


def is_dense(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dtype in dense.DTYPES


def _converts(tensor: torch.Tensor, dtype: torch.dtype, is_exact: bool) -> bool:
    if tensor.dtype == dtype:
        return True
    is_e8m0_scale = is_exact and tensor.dtype == torch.float8_e8m0fnu
    if dtype.itemsize == 1 or (tensor.itemsize == 1 and not is_e8m0_scale):
        return False
    if not is_exact or dtype == torch.float32 or tensor.is_meta:
        return True
    return torch.allclose(tensor.to(dtype).double(), tensor.double(), rtol=0, atol=0, equal_nan=True)
