"""Taking a linear layer's tensors by name, checked."""

from collections.abc import Collection, Mapping

import torch

from ...errors import bad_value, check_tensor
from ...formats import dense

CODES = ("weight", "weight_packed", "qweight")
Sharing = tuple[int | None, int | None]  # the outputs and inputs that share a scale; None is all of them


def is_stack(tensors: Mapping[str, torch.Tensor]) -> bool:
    """Whether they are those of several linear layers, on a first axis."""
    return any(tensors[name].ndim > 2 for name in CODES if name in tensors)


class StoredTensors:
    """One layer's or a stack's. Each comes out with the experts as its first axis."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], block: Sharing, symmetric: bool) -> None:
        self._tensors = tensors if is_stack(tensors) else {name: tensor[None] for name, tensor in tensors.items()}
        self._block, self.symmetric = block, symmetric

    def get(self, name: str) -> torch.Tensor | None:
        return self._tensors.get(name)

    def take(self, *spellings: str, dtypes: Collection[torch.dtype], matrix: bool = True) -> torch.Tensor:
        found = [name for name in spellings if name in self._tensors]
        if len(found) != 1:
            raise ValueError(
                f"{' and '.join(found)}: expected only one" if found else f"{spellings[0]}: no such tensor"
            )
        tensor = self._tensors[found[0]]
        check_tensor(found[0], tensor, ("E", "rows", "columns") if matrix else tensor.shape, dtypes)
        return tensor

    def factors(self, *spellings: str, shape: tuple[int, ...]) -> torch.Tensor:
        """In fp32, which is exact. Producers differ in their axes of size 1, and a stack may have a single factor."""
        tensor = self.take(*spellings, dtypes=(*dense.DTYPES, torch.float8_e8m0fnu, torch.uint8), matrix=False)
        tensor = (tensor.view(torch.float8_e8m0fnu) if tensor.dtype == torch.uint8 else tensor).float()
        if tensor.numel() == 1 and all(size == 1 for size in shape[1:]):
            return tensor.reshape(()).expand(shape).contiguous()
        if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
            name = next(name for name in spellings if name in self._tensors)
            raise bad_value(name, f"shape {list(shape)}", list(tensor.shape))
        return tensor.reshape(shape)

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows, columns = self._block
        return rows or outputs, columns or inputs
