"""A model's quantised routed experts as a checkpoint's tensors and `quantization_config`. Nothing here opens a file."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..convert.stacking import fuse_gate_up, one_expert, stack_experts
from ..formats import STORED
from ..weights import Experts, Weight, projections, with_projections
from .linears import split_linears
from .quantization import read_quantization
from .quantization.layouts import GPT_OSS_METHOD
from .quantization.schemes import PER_ROW
from .quantization.writers import (
    WRITERS,
    Encoding,
    Tensors,
    config_group,
    encoding_of,
    reblock,
    write_finegrained,
    write_modelopt,
)

ALL_BUT_EXPERTS = r"(?!.*\.experts(\.|$))"  # a pattern for modules' names
_DRAFT_LAYERS = "mtp."  # transformers does not load them
_STACKS = ("gate_up_proj", "down_proj")


class ExpertNames(NamedTuple):
    """Where a checkpoint has one layer's routed experts.

    Attributes:
        module: the name that an expert's number follows.
        linears: an expert's linear layers, with down last.
        are_stacked: transformers has no rule by which to stack such linear layers for this architecture.
    """

    module: str
    linears: tuple[str, ...]
    are_stacked: bool


def usual_linears(experts: Experts) -> tuple[str, ...]:
    """As llm-compressor names them. Gate and up stay one layer where their rows alternate."""
    first = {"up": ("up_proj",), "gate_up": ("gate_proj", "up_proj")}.get(experts.layout, ("gate_up_proj",))
    return *first, "down_proj"


class Export:
    """Chooses the layout for a model: if there is one that transformers reads rightly by itself, that one.

    Args:
        layers: unprepared experts, with gate and up in one weight. Only their shapes and global scales are read.
        dense: the names of the model's other linear layers, and of any routed experts that are not quantised.
        divides: a layout that divides by the global scales may be chosen.

    Attributes:
        method: the `quant_method`.
        caution: what to tell the user if transformers does not read the result without Turnout.
    """

    def __init__(
        self, model_type: str, layers: Mapping[ExpertNames, Experts], dense: Collection[str], divides: bool = True
    ) -> None:
        self._dense = sorted(dense)
        self._dense_experts = [name for name in self._dense if name.endswith(".experts")]
        self._has_dense_experts = any(not name.startswith(_DRAFT_LAYERS) for name in self._dense_experts)
        self._are_stacked = any(names.are_stacked for names in layers)
        methods = {WRITERS[experts.down.format].method for experts in layers.values()}
        self._encodings = _encodings(layers, whole_blocks=methods == {"fp8"} and not self._are_stacked)
        kinds = set(self._encodings.values())
        self.method = "compressed-tensors"
        if methods == {GPT_OSS_METHOD} and model_type == "gpt_oss":
            self.method = GPT_OSS_METHOD
        elif methods == {"fp8"} and not self._are_stacked and len(kinds) == 1 and min(kinds).block != PER_ROW:
            self.method = "fp8"
        elif not (divides and all(each.divides for each in kinds)):
            if len({each.format for each in kinds}) > 1:
                raise ValueError("global_scale: no checkpoint holds these exactly beside experts in another format")
            self.method = "modelopt"
        self.caution = (obstacle := self._find_obstacle(kinds)) and (
            f"transformers does not read this checkpoint without Turnout: {obstacle}. "
            'Load it with experts_implementation="turnout".'
        )

    def config(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"quant_method": self.method}
        if self.method == GPT_OSS_METHOD:
            return fields | {"modules_to_not_convert": self._dense}
        if self.method == "modelopt":
            return fields | {"quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": self._dense}
        if self.method == "fp8":
            block = list(min(self._encodings.values()).block or ())
            # Engines take only whole names, and transformers does not rename all of those to its own.
            fields |= {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
            return fields | {"modules_to_not_convert": [*self._dense, ALL_BUT_EXPERTS]}
        targets = defaultdict(list)
        for names, encoding in self._encodings.items():
            targets[encoding].append(_pattern(names.module))
        groups = [
            config_group(kind, each if len(targets) > 1 else [r"re:.*\.experts\..*"]) for kind, each in targets.items()
        ]
        formats = {group["format"] for group in groups}
        return fields | {
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [f"re:{ALL_BUT_EXPERTS}", *map(_pattern, self._dense_experts)],
        }

    def tensors(self, names: ExpertNames, experts: Experts, first: int = 0) -> Tensors:
        """Copies on the CPU. `experts` may be some of the layer's, from number `first` on, unless `has_stacks`."""
        pairs = self._stacks(names, experts) if self.has_stacks else self._linears(names, experts, first)
        return {key: each.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, each in pairs}

    @property
    def has_stacks(self) -> bool:
        return self.method == GPT_OSS_METHOD

    def read(self, names: ExpertNames, like: Experts, tensors: Mapping[str, torch.Tensor]) -> Experts:
        """The inverse of `tensors`, without stacks. The result has the blocks of `like`, or this raises ValueError."""
        producer, block = read_quantization(self.config()), self._encodings[names].block
        linears, _ = split_linears({key: tensors[key] for key in self.keys(names, like)}, producer)

        def expert(number: int) -> Experts:
            stored = [linears[f"{names.module}.{number}.{linear}"] for linear in names.linears]
            *first, down = (
                replace(each.weight(), bias=each.tensors["bias"][None] if "bias" in each.tensors else None)
                for each in stored
            )
            return with_projections(like, [fuse_gate_up(*first), down])

        saved = stack_experts(map(expert, range(like.num_experts)), like.num_experts, torch.device("cpu"))
        weights = [reblock(each, own.block) for each, own in zip(projections(saved), projections(like), strict=True)]
        for weight, before in zip(weights, projections(saved), strict=True):
            if block and not _have_equal_scales(reblock(weight, block), before):
                raise ValueError(f"{names.module}: was saved with smaller blocks than these experts' {weight.block}")
        return with_projections(like, weights)

    def keys(self, names: ExpertNames, like: Experts) -> list[str]:
        return [key for key, _ in self._linears(names, like, 0)]

    def _stacks(self, names: ExpertNames, experts: Experts) -> Iterator[tuple[str, torch.Tensor]]:
        for name, weight in zip(_STACKS, projections(experts), strict=True):
            format = STORED[weight.format]
            for field, tensor in format.as_saved(weight.parts).tensors().items():
                yield f"{names.module}.{name}{format.SUFFIXES[field]}", tensor
            if weight.bias is not None:
                yield f"{names.module}.{name}_bias", weight.bias

    def _linears(self, names: ExpertNames, experts: Experts, first: int) -> Iterator[tuple[str, torch.Tensor]]:
        encoding = self._encodings[names]
        write = {"fp8": write_finegrained, "modelopt": write_modelopt}.get(self.method, WRITERS[encoding.format].write)
        gate_up, down = (reblock(weight, encoding.block) for weight in projections(experts))
        for linear, weight in zip(names.linears, [*_split(gate_up, len(names.linears) - 1), down], strict=True):
            for expert in range(experts.num_experts):
                one, module = one_expert(weight, expert), f"{names.module}.{first + expert}.{linear}"
                yield from ((f"{module}.{leaf}", tensor) for leaf, tensor in write(one, encoding).items())
                if one.bias is not None:
                    yield f"{module}.bias", one.bias[0]

    def _find_obstacle(self, kinds: Collection[Encoding]) -> str | None:
        if self.method in ("fp8", GPT_OSS_METHOD):
            return None
        if self._are_stacked:
            return "it reads this architecture's experts only as unquantised stacks, and would leave them random"
        if len(kinds) > 1 or self._has_dense_experts:
            return "it takes all layers' experts to be in one format"
        (kind,) = kinds
        if not WRITERS[kind.format].is_read:
            return "it leaves out the experts' global scales, and would give wrong values"
        return None if kind.symmetric else "it cannot expand experts that have zero points"


def _encodings(layers: Mapping[ExpertNames, Experts], whole_blocks: bool) -> dict[ExpertNames, Encoding]:
    encodings = {}
    for names, experts in layers.items():
        gate_up, down = weights = projections(experts)
        rows = gate_up.shape[1] // (len(names.linears) - 1), down.shape[1]
        encodings[names] = encoding_of(weights, rows, whole_blocks=whole_blocks)
    return encodings


def _have_equal_scales(weight: Weight, other: Weight) -> bool:
    """Zero points included."""
    others = other.parts.tensors()
    return all(torch.equal(each, others[name]) for name, each in weight.parts.tensors().items() if name != "data")


def _pattern(module: str) -> str:
    return rf"re:{re.escape(module)}\..*"


def _split(weight: Weight, count: int) -> Sequence[Weight]:
    """Into equal runs of rows. No block may lie in two."""
    return [weight.map(lambda tensor, at=index: tensor.chunk(count, 1)[at]) for index in range(count)]  # type: ignore[misc]
