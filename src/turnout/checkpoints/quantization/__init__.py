"""Other people's quantised layers as `Weight`s. Nothing here opens a file.

quantization = read_quantization(config["quantization_config"])
scheme = quantization.scheme_of("model.layers.3.mlp.experts.7.up_proj")
weight = scheme.to_weight({"qweight": ..., "qzeros": ..., "scales": ...})
"""

from typing import Any

import msgspec

from ..schemas import check_supported, parse
from .compressed_tensors import CompressedTensors
from .finegrained import FineGrainedFp8, GptOssMxfp4
from .gptq import AutoRound, Awq, Gptq
from .layouts import GPT_OSS_METHOD
from .modelopt import ModelOpt
from .producer import ProducerConfig
from .schemes import PLAIN, Scheme, is_plain
from .stored import CODES

METHODS: dict[str, type[ProducerConfig]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": FineGrainedFp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    GPT_OSS_METHOD: GptOssMxfp4,
    "mxfp8": FineGrainedFp8,
}


class _Method(msgspec.Struct):
    quant_method: str


def read_quantization(fields: Any, *, expert_dtype: str | None = None) -> ProducerConfig:
    """Checks a `quantization_config`, or the whole of ModelOpt's hf_quant_config.json.

    `expert_dtype` is the field of that name beside it, by which DeepSeek-V4 gives its routed experts their own format.
    """
    name = "quantization_config"
    fields = parse(fields, dict[str, Any], name)
    if "quantization" in fields:
        return parse(fields["quantization"], ModelOpt, "quantization")
    fields = with_method(fields)
    method = parse(fields, _Method, name).quant_method
    check_supported(f"{name}.quant_method", method, METHODS)
    return parse(fields | {"expert_dtype": expert_dtype}, METHODS[method], name)


def with_method(fields: dict[str, Any]) -> dict[str, Any]:
    """Older exports of ModelOpt name none."""
    return {"quant_method": "modelopt"} | fields if "quant_algo" in fields else fields
