"""Writing tensors as safetensors shards with an index, holding one shard at a time."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from .files import INDEX
from .writing import write_json

_SHARD_BYTES = 2**32


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._held, self._written = folder, dict[str, torch.Tensor](), list[list[str]]()
        self._held_bytes = self._total_bytes = 0

    def add(self, tensors: dict[str, torch.Tensor]) -> int:
        """Returns their size in bytes."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held_bytes + size > _SHARD_BYTES:
            self.flush()
        self._held |= tensors
        self._held_bytes, self._total_bytes = self._held_bytes + size, self._total_bytes + size
        return size

    def flush(self) -> None:
        if self._held:
            try:
                save_file(self._held, self._folder / f"{len(self._written)}.part", {"format": "pt"})
            except SafetensorError as error:
                raise OSError(f"{self._folder}: cannot write a shard ({error})") from error
            self._written.append(list(self._held))
            self._held, self._held_bytes = {}, 0

    def finish(self) -> None:
        """A shard's name says how many there are, so they are named last."""
        places: dict[str, str] = {}
        for index, keys in enumerate(self._written):
            name = f"model-{index + 1:05}-of-{len(self._written):05}.safetensors"
            (self._folder / f"{index}.part").rename(self._folder / name)
            places |= dict.fromkeys(keys, name)
        write_json(self._folder / INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": places})
