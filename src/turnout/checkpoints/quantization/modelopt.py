"""NVIDIA's Model Optimizer."""

import msgspec

from ..schemas import check_supported
from .producer import ProducerConfig, groups_of, is_listed
from .schemes import PER_ROW, PER_TENSOR, PLAIN, Scheme

_INT4, _FP8_BLOCKS = ("W4A16_AWQ", "W4A8_AWQ"), "FP8_PB_WO"
_SCHEMES = {
    "FP8": Scheme("FP8", PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("FP8", PER_ROW),
    "MXFP8": Scheme("FP8", (1, 32)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), Scheme("MXFP4")),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"), Scheme("ModelOpt NVFP4")),
}


class _LayerAlgorithm(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class ModelOpt(ProducerConfig):
    quant_algo: str | None = None
    group_size: int | None = None
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, _LayerAlgorithm] = msgspec.field(default_factory=dict)

    def _choose(self, module: str) -> Scheme:
        layer = _LayerAlgorithm(self.quant_algo, self.group_size)
        if self.quant_algo == "MIXED_PRECISION":
            layer = self._own_entry(module)
        if layer.quant_algo is None or is_listed(module, self.ignore or self.exclude_modules):
            return PLAIN
        check_supported("quant_algo", layer.quant_algo, (*_SCHEMES, *_INT4, _FP8_BLOCKS))
        if layer.quant_algo in _INT4:
            return Scheme("ModelOpt INT4", groups_of(layer.group_size or 128))
        if layer.quant_algo == _FP8_BLOCKS:
            return Scheme("FP8", (layer.group_size or 128, layer.group_size or 128))
        return _SCHEMES[layer.quant_algo]

    def _own_entry(self, module: str) -> _LayerAlgorithm:
        """A module's experts may have one entry between them."""
        while module and module not in self.quantized_layers:
            module = module.rpartition(".")[0]
        return self.quantized_layers.get(module, _LayerAlgorithm())
