"""Repacking weights for the GPU that they are on, and back."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, TypeVar

import torch

from ..device import gpu_of
from ..dispatch.selection import has_hopper
from ..errors import bad_type
from ..formats import mxfp4_packed
from ..weights import Experts, Weight

Weights = TypeVar("Weights", bound=Experts | Weight)


class _Deinterleaved(Experts):
    """Packed experts whose gate and up rows alternated before. A strip of the packed format holds only one kind."""


def prepare(experts: Weights) -> Weights:
    """The same experts (or one `Weight`, for `grouped_mm`) in the form that runs fastest on their GPU.

    Only MXFP4 on Hopper gains, where its sizes are multiples of 64; anything else is returned as it is. The result
    stays at 4 bits, and keeps no reference to the codes and scales that it was made from.
    """
    return pack(experts) if has_hopper(gpu_of(_any_weight(experts).data.device)) else experts


def pack(experts: Any) -> Any:
    """What `prepare` does on Hopper, on any device."""
    if isinstance(experts, Weight):
        return _pack(experts) if _can_pack(experts) else experts
    shared = experts.shared and pack(experts.shared)
    if not _can_pack(experts.down):
        return _with_shared(experts, shared)
    kind, ways, layout = (
        (_Deinterleaved, 2, "gate_up") if experts.layout == "interleaved" else (Experts, 1, experts.layout)
    )
    gate_up = _each(experts.gate_up, lambda weight: _pack(weight, ways))
    return _rebuild(kind, experts, gate_up=gate_up, down=_pack(experts.down), layout=layout, shared=shared)


def unprepare(experts: Weights) -> Weights:
    """The inverse of `prepare`, exact to the bit."""
    _any_weight(experts)
    return _restore(experts)


def _restore(experts: Any) -> Any:
    if isinstance(experts, Weight):
        return _unpack(experts) if experts.format == "mxfp4_packed" else experts
    shared = experts.shared and _restore(experts.shared)
    if experts.down.format != "mxfp4_packed":
        return _with_shared(experts, shared)
    ways, layout = (
        (experts.intermediate_size, "interleaved") if type(experts) is _Deinterleaved else (1, experts.layout)
    )
    gate_up = _each(experts.gate_up, lambda weight: _unpack(weight, ways))
    return _rebuild(Experts, experts, gate_up=gate_up, down=_unpack(experts.down), layout=layout, shared=shared)


def _with_shared(experts: Experts, shared: Experts | None) -> Experts:
    return experts if shared is experts.shared else _rebuild(type(experts), experts, shared=shared)


def _any_weight(experts: Experts | Weight) -> Weight:
    if not isinstance(experts, Experts | Weight):
        raise bad_type("experts", "an Experts or a Weight", type(experts).__name__)
    return experts.down if isinstance(experts, Experts) else experts


def _can_pack(weight: Weight) -> bool:
    return weight.format == "mxfp4" and all(size % mxfp4_packed.GRANULE == 0 for size in weight.shape[1:])


def _each(gate_up: Weight | tuple[Weight, Weight], convert: Callable[[Weight], Weight]) -> Weight | tuple[Weight, ...]:
    return tuple(map(convert, gate_up)) if isinstance(gate_up, tuple) else convert(gate_up)


def _rebuild(kind: type[Experts], experts: Experts, **changes: Any) -> Experts:
    return kind(**({field.name: getattr(experts, field.name) for field in fields(experts)} | changes))


def _deal(rows: torch.Tensor, ways: int) -> torch.Tensor:
    """Every `ways`-th row of [E, rows, ...] from row 0, then from row 1, and so on. rows / ways undoes it."""
    return rows if ways == 1 else rows.unflatten(1, (-1, ways)).transpose(1, 2).flatten(1, 2)


def _deal_additions(weight: Weight, ways: int) -> dict[str, Any]:
    bias, lora = weight.bias, weight.lora
    return {
        "bias": None if bias is None else _deal(bias, ways),
        "lora": lora and replace(lora, b=_deal(lora.b, ways)),
    }


def _pack(weight: Weight, ways: int = 1) -> Weight:
    assert weight.scale is not None
    data, scale = mxfp4_packed.empty(*weight.shape, weight.data.device)
    for expert in range(0 if data.is_meta else len(data)):  # one at a time, to bound the temporaries
        one = slice(expert, expert + 1)
        data[one], scale[one] = mxfp4_packed.pack(_deal(weight.data[one], ways), _deal(weight.scale[one], ways))
    return Weight(data, "mxfp4_packed", scale=scale, **_deal_additions(weight, ways))


def _unpack(weight: Weight, ways: int = 1) -> Weight:
    assert weight.scale is not None
    experts, outputs, inputs = weight.shape
    data = weight.scale.new_empty(experts, outputs, inputs // 2)
    scale = weight.scale.new_empty(experts, outputs, inputs // 32)
    for expert in range(experts):
        one = slice(expert, expert + 1)
        data[one], scale[one] = (_deal(each, ways) for each in mxfp4_packed.unpack(weight.data[one], weight.scale[one]))
    return Weight(data, "mxfp4", scale=scale, **_deal_additions(weight, ways))
