"""The methods that transformers itself reads: its FP8 and MXFP8, and gpt-oss's MXFP4."""

from dataclasses import replace

import msgspec

from ..schemas import check_supported
from .producer import ProducerConfig, Size, is_listed
from .schemes import PER_TENSOR, PLAIN, Scheme


class GptOssMxfp4(ProducerConfig):
    modules_to_not_convert: list[str] | None = None

    def _choose(self, module: str) -> Scheme:
        return PLAIN if is_listed(module, self.modules_to_not_convert) else Scheme("MXFP4")


class FineGrainedFp8(ProducerConfig):
    quant_method: str
    weight_block_size: tuple[Size, Size] | msgspec.UnsetType | None = msgspec.UNSET
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    expert_dtype: str | None = None

    def _choose(self, module: str) -> Scheme:
        if is_listed(module, self.modules_to_not_convert or self.ignored_layers):
            return PLAIN
        fp8 = self._fp8()
        if self.expert_dtype is None or not is_listed(module, ["experts"]):
            return fp8
        routed = {"fp8": fp8, "fp4": Scheme("MXFP4"), "fp8 or fp4": replace(fp8, others=(Scheme("MXFP4"),))}
        check_supported("expert_dtype", self.expert_dtype, routed)
        return routed[self.expert_dtype]

    def _fp8(self) -> Scheme:
        if self.weight_block_size is not msgspec.UNSET:
            return Scheme("FP8", self.weight_block_size or PER_TENSOR)
        # Without the field, transformers takes blocks of 128, and AutoFP8 means one scale for each tensor.
        other = (1, 32) if self.quant_method == "mxfp8" else PER_TENSOR
        return Scheme("FP8", (128, 128), others=(Scheme("FP8", other),))
