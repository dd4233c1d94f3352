"""Weight formats. Each is a module with the functions of `Format`."""

from typing import Protocol

import torch

from . import dense, fp8_block, mxfp4, mxfp4_packed

Block = tuple[int, int]


class Format(Protocol):
    def wrap(
        self, data: torch.Tensor, scale: torch.Tensor | None, block: Block | None
    ) -> tuple[torch.Tensor, torch.Tensor | None, Block | None]:
        """Checks the tensors, and returns views of them in the one form that kernels read."""

    def shape(self, data: torch.Tensor) -> tuple[int, int, int]:
        """Experts, outputs and inputs."""

    def decode(
        self, data: torch.Tensor, scale: torch.Tensor | None, block: Block | None, dtype: torch.dtype
    ) -> torch.Tensor:
        """The values [E, out, in], rounded once to `dtype`."""


FORMATS: dict[str, Format] = {"dense": dense, "fp8_block": fp8_block, "mxfp4": mxfp4, "mxfp4_packed": mxfp4_packed}
