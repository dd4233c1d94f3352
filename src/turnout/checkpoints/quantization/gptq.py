"""GPTQ, AWQ and AutoRound, which store the same three tensors in two packings."""

from typing import Any

import msgspec

from ..schemas import check_supported, compile_pattern
from .layouts import ACT_ORDER
from .producer import ProducerConfig, groups_of, is_listed
from .schemes import PLAIN, Scheme

_GPTQ_VERSIONS = {"gptq": "GPTQ v1", "gptq_v2": "GPTQ v2"}
_AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "GPTQ v1",
    "auto_round:gptqmodel": "GPTQ v2",
    "auto_round": "GPTQ v2",
    "auto_round:auto_awq": "AWQ",
}


class _Override(msgspec.Struct):
    """What single layers may have of their own."""

    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    desc_act: bool | None = None
    data_type: str | None = None


class _Grouped(ProducerConfig):
    bits: int = 4
    group_size: int = 128
    sym: bool | None = None  # if it is left out, the zero points that are stored are kept, which is exact either way
    desc_act: bool | None = None
    static_groups: bool | None = None  # with these, act-order leaves the groups in order
    data_type: str = "int"

    def _scheme(self, layout: str, override: _Override | None = None) -> Scheme:
        changes = msgspec.structs.asdict(override or _Override())
        own = msgspec.structs.replace(self, **{name: value for name, value in changes.items() if value is not None})
        if own.bits >= 16:
            return PLAIN
        check_supported("bits", own.bits, (4,))
        check_supported("data_type", own.data_type, ("int", "int_sym", "int_asym"))
        if own.desc_act and own.group_size != -1 and not own.static_groups:
            raise ValueError(f"desc_act: true is {ACT_ORDER}")
        return Scheme(layout, groups_of(own.group_size), symmetric=bool(own.sym))


class Gptq(_Grouped):
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = None
    pack_dtype: str = "int32"
    rotation: str | None = None
    dynamic: dict[str, _Override] | None = None

    def _choose(self, module: str) -> Scheme:
        version = "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format or "gptq").lower()
        check_supported("checkpoint_format", version, _GPTQ_VERSIONS)
        check_supported("pack_dtype", self.pack_dtype, ("int32",))
        check_supported("rotation", self.rotation, (None,))
        for pattern, override in (self.dynamic or {}).items():
            if compile_pattern("dynamic", pattern.removeprefix("-:").removeprefix("+:")).match(module):
                return PLAIN if pattern.startswith("-:") else self._scheme(_GPTQ_VERSIONS[version], override)
        return self._scheme(_GPTQ_VERSIONS[version])


class Awq(_Grouped):
    version: str | None = None
    format: str | None = None
    backend: str | None = None
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None

    def _choose(self, module: str) -> Scheme:
        if any(part in module for part in self.modules_to_not_convert or ()):
            return PLAIN
        version = self.backend if self.backend == "llm-awq" else self.version or self.format or "gemm"
        check_supported("version", version.lower(), ("gemm",))
        return self._scheme("AWQ", _Override(sym=not self.zero_point))


class AutoRound(_Grouped):
    packing_format: str | None = None
    backend: str = "auto"  # where early releases gave the packing
    rotation_config: Any = None
    block_name_to_quantize: list[str] | str | None = None
    extra_config: dict[str, _Override] | None = None

    def _choose(self, module: str) -> Scheme:
        packing = self.packing_format or ("auto_round:auto_gptq" if self.backend == "auto" else self.backend)
        check_supported("packing_format", packing, _AUTO_ROUND_PACKINGS)
        check_supported("rotation_config", self.rotation_config or None, (None,))
        override, blocks = self._override(module), self.block_name_to_quantize
        if (
            override is None
            and blocks
            and not is_listed(module, blocks.split(",") if isinstance(blocks, str) else blocks)
        ):
            return PLAIN
        return self._scheme(_AUTO_ROUND_PACKINGS[packing], override)

    def _override(self, module: str) -> _Override | None:
        """A key is a module's name, or else a pattern."""
        overrides = self.extra_config or {}
        if module in overrides:
            return overrides[module]
        patterns = (key for key in overrides if not set(key).isdisjoint("*+?^$[(|\\"))
        return next((overrides[key] for key in patterns if compile_pattern("extra_config", key).search(module)), None)
