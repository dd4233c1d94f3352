"""The tensors of one layer's MoE block, by their names within it."""

import re
from collections.abc import Collection, Sequence

import torch

from ..errors import bad_value, check_tensor
from .files import Checkpoint

ROUTER = ("gate.weight", "router.weight", "router.layer.weight")
_ROUTER_NAME = re.compile(rf"((?:model\.)?layers\.(\d+)\.(?:mlp|block_sparse_moe|ffn)\.)(?:{'|'.join(ROUTER)})")
_NOT_NEEDED = ("activation_scale", "input_scale")  # activations are scaled as they come


class Block:
    def __init__(self, checkpoint: Checkpoint, layer: int, device: torch.device) -> None:
        self._listing, files = checkpoint.locate_tensors()
        prefixes = {int(match[2]): match[1] for match in map(_ROUTER_NAME.fullmatch, files) if match}
        if not prefixes:
            raise ValueError(f"{self._listing}: none of its {len(files)} tensors is the router of an MoE block")
        if layer not in prefixes:
            raise bad_value("layer", f"one that has experts in {checkpoint.source} ({_list(sorted(prefixes))})", layer)
        self._checkpoint, self._prefix, self.device = checkpoint, prefixes[layer], device
        self._files = {
            name.removeprefix(self._prefix): file for name, file in files.items() if name.startswith(self._prefix)
        }
        self._unread = {name for name in self._files if not name.endswith(_NOT_NEEDED)}

    def find(self, *names: str) -> str | None:
        """The first of these spellings that the block has."""
        return next((name for name in names if name in self._files), None)

    def require(self, *names: str) -> str:
        name = self.find(*names)
        if name is None:
            raise self.error(" or ".join(names), "no such tensor")
        return name

    def load(self, name: str, *, transpose: bool = False) -> torch.Tensor:
        """A contiguous copy on the device, which owes nothing to the file."""
        return self.view(name, transpose=transpose).to(self.device, copy=True, memory_format=torch.contiguous_format)

    def view(self, name: str, *, transpose: bool = False) -> torch.Tensor:
        """A view of the mapped file, of which only the pages that are touched get read."""
        tensor = self._read(name)
        return tensor.mT if transpose and tensor.ndim > 1 else tensor

    def skip(self, modules: Collection[str]) -> None:
        """These modules are another rank's to read."""
        prefixes = tuple(f"{module}." for module in modules)
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def load_checked(
        self, names: Sequence[str], shape: Sequence[int | str], dtypes: Collection[torch.dtype]
    ) -> torch.Tensor:
        name = self.require(*names)
        tensor = self.load(name)
        try:
            check_tensor("data", tensor, shape, dtypes)
        except (ValueError, TypeError) as error:
            raise self.error(name, error) from error
        return tensor

    def stack(self, names: Sequence[Sequence[str]]) -> torch.Tensor:
        """Entry e is the tensors `names[e]`, end to end. They go straight to their place, one at a time."""
        first = self._read(self.require(names[0][0]))
        stacked = torch.empty(len(names), len(names[0]), *first.shape, dtype=first.dtype, device=self.device)
        for expert, parts in enumerate(names):
            for part, name in enumerate(parts):
                tensor = self._read(self.require(name))
                if (tensor.dtype, tensor.shape) != (first.dtype, first.shape):
                    expected, got = (f"{t.dtype} {list(t.shape)}" for t in (first, tensor))
                    raise self.error(name, f"expected {expected}, as {names[0][0]} is, got {got}")
                stacked[expert, part] = tensor
        return stacked.flatten(1, min(2, stacked.ndim - 1))

    def check_all_read(self) -> None:
        if self._unread:
            raise self.error(min(self._unread), "a tensor that this architecture is not known to have")

    def error(self, name: str, problem: object) -> ValueError:
        file = self._listing.parent / self._files[name] if name in self._files else self._listing
        return ValueError(f"{file}: {self._prefix}{name}: {problem}")

    def _read(self, name: str) -> torch.Tensor:
        self._unread.discard(name)
        return self._checkpoint.read(self._files[name], self._prefix + name)


def _list(layers: list[int]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f"{layers[0]} to {layers[-1]}"
    return ", ".join(map(str, layers))
