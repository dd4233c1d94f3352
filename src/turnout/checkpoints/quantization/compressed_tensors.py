"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterable

import msgspec

from ..schemas import check_supported, compile_pattern
from .layouts import ACT_ORDER, UNCOMPRESSED
from .producer import ProducerConfig, Size, groups_of
from .schemes import PER_ROW, PER_TENSOR, PLAIN, Scheme

_UNPACKED = ("naive-quantized", "int-quantized")
_FP8 = ("float-quantized", "naive-quantized", "mxfp8-quantized")
_FP4 = {16: ("nvfp4-pack-quantized", "compressed-tensors NVFP4"), 32: ("mxfp4-pack-quantized", "MXFP4")}


class _WeightArguments(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def scheme(self, format: str) -> Scheme:
        if self.actorder not in (None, False, "weight", "static"):
            raise ValueError(f"actorder: {self.actorder!r} is {ACT_ORDER}")
        kind = f"{self.num_bits}-bit {self.type.lower()}"
        check_supported("type and num_bits", kind, ("4-bit int", "4-bit float", "8-bit float"))
        strategy = (self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")).lower()
        if kind == "4-bit int":
            check_supported(f"format, for {kind}s", format, ("pack-quantized", *_UNPACKED))
            check_supported(f"strategy, for {kind}s", strategy, ("group", "channel"))
            layout = "compressed-tensors INT4" + " in bytes" * (format in _UNPACKED)
            return Scheme(layout, groups_of(self.group_size), symmetric=self.symmetric)
        check_supported(f"symmetric, for {kind}s", self.symmetric, (True,))
        if kind == "4-bit float":
            check_supported(f"group_size, for {kind}s", self.group_size, _FP4)
            expected, layout = _FP4[self.group_size or 0]
            check_supported(f"format, for {kind}s in groups of {self.group_size}", format, (expected,))
            return Scheme(layout)
        check_supported(f"format, for {kind}s", format, _FP8)
        check_supported(f"strategy, for {kind}s", strategy, ("tensor", "channel", "group", "block"))
        if strategy == "block" and self.block_structure is None:
            raise ValueError("block_structure: missing")
        if strategy == "group":
            return Scheme("FP8", groups_of(self.group_size))
        return Scheme("FP8", self.block_structure or (PER_ROW if strategy == "channel" else PER_TENSOR))


class _ConfigGroup(msgspec.Struct):
    targets: list[str]
    weights: _WeightArguments | None = None
    format: str | None = None


class _Transform(msgspec.Struct):
    targets: list[str] | str
    location: str
    ignore: list[str] | str = []


class _TransformGroup(msgspec.Struct):
    apply: list[_Transform] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _TransformGroup] = {}


class _Sparsity(msgspec.Struct):
    format: str = UNCOMPRESSED


class CompressedTensors(ProducerConfig):
    config_groups: dict[str, _ConfigGroup] | None = None
    format: str = UNCOMPRESSED
    ignore: list[str] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None

    def _choose(self, module: str) -> Scheme:
        check_supported("sparsity_config.format", (self.sparsity_config or _Sparsity()).format, (UNCOMPRESSED,))
        self._check_transforms(module)
        groups = {target: group for group in (self.config_groups or {}).values() for target in group.targets}
        target = _best_match(module, groups)
        if target is None or _best_match(module, self.ignore or ()):
            return PLAIN
        group = groups[target]
        return PLAIN if group.weights is None else group.weights.scheme(group.format or self.format)

    def _check_transforms(self, module: str) -> None:
        """Those on a weight are part of it already."""
        for group in (self.transform_config or _Transforms()).config_groups.values():
            for each in group.apply:
                applies = _best_match(module, each.targets) and not _best_match(module, each.ignore)
                if applies and each.location in ("input", "output"):
                    raise ValueError(f"transform_config: rotating the {each.location} of {module} is not supported")


def _best_match(module: str, targets: Iterable[str] | str) -> str | None:
    """A name goes before a pattern, and that before a class. Patterns are tried in alphabetical order."""
    targets = [targets] if isinstance(targets, str) else sorted(targets)
    if module in targets:
        return module
    for target in targets:
        if target.startswith("re:") and compile_pattern("targets and ignore", target[3:]).match(module):
            return target
    return "Linear" if "Linear" in targets else None
