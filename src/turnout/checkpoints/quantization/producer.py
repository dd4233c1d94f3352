"""What every producer's `quantization_config` answers."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Annotated

import msgspec

from .schemes import PLAIN, Scheme, is_plain

Size = Annotated[int, msgspec.Meta(gt=0)]


class ProducerConfig(msgspec.Struct, kw_only=True):
    def scheme_of(self, module: str, stored: Collection[str] | None = None) -> Scheme:
        """How a linear layer, or a stack of them, is stored. One that cannot be computed exactly raises ValueError.

        Args:
            module: its whole name in the checkpoint.
            stored: the last parts of its tensors' names, if they are known. They tell best whether it was left as it
                is: producers pass over routers and layers of odd sizes without listing them.
        """
        if stored is not None and is_plain(stored):
            return PLAIN
        try:
            scheme = self._choose(module)
        except ValueError as error:
            raise ValueError(f"quantization_config: {error}") from error
        if scheme == PLAIN and stored is not None:
            raise ValueError(
                f"quantization_config: leaves {module} unquantised, but it has {', '.join(sorted(stored))}"
            )
        return scheme

    def _choose(self, module: str) -> Scheme:
        raise NotImplementedError


def is_listed(module: str, wildcards: Iterable[str] | None) -> bool:
    """Whether one of them stands for whole parts of the name, such as the module itself or one that holds it."""
    return any(fnmatchcase(f".{module}.", f"*.{wildcard.strip('.')}.*") for wildcard in wildcards or ())


def groups_of(size: int | None) -> tuple[int, int | None]:
    """The block of a `group_size`, where -1 is the whole row."""
    if size is not None and size != -1 and (size < 1 or size % 32):
        raise ValueError(f"group_size: {size} is not supported; expected a multiple of 32, or -1 for whole rows")
    return 1, None if size == -1 else size
