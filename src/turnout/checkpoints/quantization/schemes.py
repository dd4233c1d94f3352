"""How a linear layer is stored, as a value."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from ...weights import Weight
from .layouts import LAYOUTS, SCALES
from .stored import Sharing, StoredTensors

PER_TENSOR, PER_ROW = (None, None), (1, None)
# Activations are scaled as they come, and a shape shows in the tensors.
_UNUSED = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "weight_shape")


@dataclass(frozen=True)
class Scheme:
    """How one linear layer is stored.

    Attributes:
        layout: a key of `LAYOUTS`.
        block: the outputs and inputs that share a scale, where the layout leaves that open. None is all of them.
        symmetric: integer codes have no zero points of their own.
        others: what else the config may mean, tried in order if the tensors do not fit.
    """

    layout: str
    block: Sharing | None = None
    _: KW_ONLY
    symmetric: bool = True
    others: tuple["Scheme", ...] = ()

    @property
    def format(self) -> str:
        return LAYOUTS[self.layout].format

    def __str__(self) -> str:
        named: dict[Any, str] = {None: "", PER_TENSOR: " per tensor", PER_ROW: " per channel"}
        rows, inputs = self.block or PER_TENSOR
        sharing = f" in groups of {inputs}" if rows == 1 else f" in blocks of {rows} x {inputs}"
        return self.layout + named.get(self.block, sharing) + " with zero points" * (not self.symmetric)

    def to_weight(self, tensors: Mapping[str, torch.Tensor]) -> Weight:
        """From one layer's tensors, by the last parts of their names, or from several layers' stacked on a first axis.

        The result may share memory with them. Anything that it would leave out or get wrong raises ValueError.
        """
        try:
            self._check_names(tensors.keys())
            stored = StoredTensors(tensors, self.block or PER_TENSOR, self.symmetric)
            return Weight(format=self.format, bias=stored.get("bias"), **LAYOUTS[self.layout].convert(stored))
        except (ValueError, TypeError) as error:
            for other in self.others:
                with suppress(ValueError):
                    return other.to_weight(tensors)
            raise ValueError(f"as {self}: {error}") from error

    def _check_names(self, names: Collection[str]) -> None:
        if "pre_quant_scale" in names:
            raise ValueError("pre_quant_scale: scaling each expert's input by factors of its own is not supported")
        if unknown := set(names) - {*LAYOUTS[self.layout].names, "bias", *_UNUSED}:
            raise ValueError(f"{min(unknown)}: a tensor that this format is not known to have")


PLAIN = Scheme("unquantised")


def is_plain(names: Collection[str]) -> bool:
    return "weight" in names and not any(name in names for name in (*SCALES, "weight_scale_2"))
