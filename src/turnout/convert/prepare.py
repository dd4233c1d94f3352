"""Repacking weights for the GPU that they are on, and back."""

from typing import Any, TypeVar

from ..device import gpu_of
from ..dispatch.selection import GLUON, best_present
from ..errors import bad_type
from ..formats import PACKED, packed_name, stored_name, strips
from ..formats.parts import Parts, by_expert
from ..weights import Experts, Weight, projections, with_projections

Weights = TypeVar("Weights", bound=Experts | Weight)


def prepare(experts: Weights) -> Weights:
    """The same experts (or one `Weight`, for `grouped_mm`) in the form that runs fastest on their GPU.

    Only 4-bit weights gain, on a GPU that has a Gluon backend, where their sizes are multiples of 64; anything else is
    returned as it is. The result stays at 4 bits, and keeps no reference to the codes and scales that it was made from.
    It has the same rows in the same order, and the very same bias and LoRA.
    """
    return pack(experts) if best_present(gpu_of(_any_weight(experts).data.device)) in GLUON else experts


def pack(experts: Any) -> Any:
    """What `prepare` does on such a GPU, on any device."""
    if isinstance(experts, Weight):
        return pack_weight(experts, False) if _can_pack(experts) else experts
    shared, weights = experts.shared and pack(experts.shared), projections(experts)
    if all(map(_can_pack, weights)):
        *first, down = weights
        weights = *(pack_weight(weight, experts.layout == "interleaved") for weight in first), pack_weight(down, False)
    elif shared is experts.shared:
        return experts
    return with_projections(experts, weights, shared=shared)


def unprepare(experts: Weights) -> Weights:
    """The inverse of `prepare`, exact to the bit."""
    _any_weight(experts)
    return experts.map(_unpack) if isinstance(experts, Experts) else _unpack(experts)  # type: ignore


def _any_weight(experts: Experts | Weight) -> Weight:
    if not isinstance(experts, Experts | Weight):
        raise bad_type("experts", "an Experts or a Weight", type(experts).__name__)
    return experts.down if isinstance(experts, Experts) else experts


def _can_pack(weight: Weight) -> bool:
    format = PACKED.get(packed_name(weight.format))
    return format is not None and format.can_pack(weight.parts)


def pack_weight(weight: Weight, interleaved: bool) -> Weight:
    name = packed_name(weight.format)

    def convert(parts: Parts) -> Parts:
        if not interleaved:
            return PACKED[name].pack(parts)
        packed = PACKED[name].pack(parts.map(strips.deinterleave))
        return packed._replace(data=packed.data.unflatten(1, (2, -1)))

    return weight.with_parts(by_expert(convert, weight.parts.map(lambda tensor: tensor.detach())), format=name)


def _unpack(weight: Weight) -> Weight:
    if weight.format not in PACKED:
        return weight
    format = PACKED[weight.format]

    def convert(parts: Parts) -> Parts:
        if not strips.is_deinterleaved(parts.data):
            return format.unpack(parts)
        return format.unpack(parts._replace(data=parts.data.flatten(1, 2))).map(strips.interleave)

    return weight.with_parts(by_expert(convert, weight.parts), format=stored_name(weight.format))
