"""An `Experts` as a module: its tensors are parameters, named and saved as checkpoints have them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import torch

from ..convert.prepare import pack, prepare, unprepare
from ..convert.quantization import quantize
from ..errors import bad_value, check_choice, check_type
from ..formats.mxfp4 import GROUP
from ..functional import apply_experts
from ..routing import Routing
from ..weights import Experts, Lora, Weight, has_lora
from .pinned import PinnedDtypes

# What follows a projection's name in the names of its data and of its scales.
_SUFFIXES = {
    "dense": ("", None),
    "fp8_block": ("", "_scale_inv"),
    "mxfp4": ("_blocks", "_scales"),
    "mxfp4_packed": ("_blocks", "_scales"),
}


class ExpertsModule(PinnedDtypes):
    """Holds `experts` without a copy. Dense weights are trained, and quantised ones are frozen with their biases.

    The state dict has checkpoint layout whether or not the module is prepared, and loading one writes in place.
    """

    shared: "ExpertsModule | None"

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        check_type("experts", experts, Experts)
        if has_lora(experts):
            raise bad_value("experts", "weights without LoRA, which `add_lora` adds to a module", "some with it")
        self._hold(experts)
        self.shared = None if experts.shared is None else ExpertsModule(experts.shared)
        self._placement = experts.placement
        self.register_buffer("placement_map", getattr(experts.placement, "map", None))

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`apply_experts` for x [T, H], and ids and weights [T, K]. The result has the dtype of x."""
        return apply_experts(x, Routing(expert_ids, weights), self.as_experts(), out_dtype=x.dtype)

    def as_experts(self) -> Experts:
        """The parameters as they are now, LoRA included, for the functional API."""
        placement = self._placement
        if placement is not None and placement.map is not None:
            placement = replace(placement, map=self._buffers["placement_map"])
        shared = None if self.shared is None else self.shared.as_experts()
        weights = self._weights(self._tensors(), self._format, self._modules.get("adapter"))
        return self._kind(*weights, placement=placement, shared=shared, **self._options)

    def prepare(self) -> Self:
        """`turnout.prepare`, in place."""
        if self.shared is not None:
            self.shared.prepare()
        return self._become(prepare(self._routed()))

    def unprepare(self) -> Self:
        """`turnout.unprepare`, in place."""
        if self.shared is not None:
            self.shared.unprepare()
        return self._become(unprepare(self._routed()))

    def quantize(self, format: str) -> Self:
        """Rounds the routed experts to "fp8_block" or "mxfp4", in place, unless they have that format already."""
        check_format(self._routed(), format)
        if self._format.startswith(format):
            return self
        source = unprepare(self._routed())
        weights = [quantize(weight, format) for weight in named_projections(source).values()]
        gate_up: Any = weights[0] if len(weights) == 2 else tuple(weights[:2])
        return self._become(Experts(gate_up, weights[-1], **_options_of(source)))

    def extra_repr(self) -> str:
        count, hidden, intermediate = self._routed().down.shape
        return f"{count} experts, {hidden} x {intermediate}, {self._format}, {self._options['activation'].name}"

    def _routed(self) -> Experts:
        """Without the shared expert, the placement and LoRA."""
        return self._kind(*self._weights(self._tensors(), self._format), **self._options)

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Read as attributes, since FSDP and parametrisations take tensors out of `_parameters`."""
        return {name: getattr(self, name) for name in self._names}

    def _weights(self, tensors: Any, format: str, adapter: Any = None) -> tuple[Any, Weight]:
        """`gate_up` and `down`."""
        data, scale = _SUFFIXES[format]
        weights = []
        for name, block in self._blocks.items():
            lora = lora_of(adapter, name)
            if lora is not None and name == "gate_up_proj" and self._is_deinterleaved:
                lora = Lora(lora.a, torch.cat((lora.b[:, 0::2], lora.b[:, 1::2]), 1), lora.scale)
            scales, bias = tensors[name + scale] if scale else None, tensors.get(name + "_bias")
            weights.append(Weight(tensors[name + data], format, scale=scales, bias=bias, block=block, lora=lora))
        return weights[0] if len(weights) == 2 else (weights[0], weights[1]), weights[-1]

    @property
    def _is_deinterleaved(self) -> bool:
        """`prepare` marks experts whose gate and up rows it has parted with a subclass."""
        return self._kind is not Experts

    def _become(self, experts: Experts) -> Self:
        if experts.down.format != self._format:
            self._hold(experts)
        return self

    def _hold(self, experts: Experts) -> None:
        self._kind, self._format, self._options = type(experts), experts.down.format, _options_of(experts)
        self._blocks = {name: weight.block for name, weight in named_projections(experts).items()}
        self._parameters.clear()
        tensors = _tensors_of(experts)
        self._names = tuple(tensors)
        for name, tensor in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(tensor.detach(), requires_grad=self._format == "dense"))

    def _pinned(self) -> Iterable[torch.Tensor | None]:
        if self._format == "dense":
            return ()
        return [tensor for name, tensor in self._parameters.items() if not name.endswith("_bias")]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._format == "mxfp4_packed":
            destination.update({prefix + name: each for name, each in _tensors_of(unprepare(self._routed())).items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        given = {name: state_dict[prefix + name] for name in self._parameters if prefix + name in state_dict}
        if problems := [prefix + text for name, tensor in given.items() if (text := self._problem(name, tensor))]:
            rest[-1].extend(problems)  # the error messages
            return
        if given and self._format == "mxfp4_packed":
            repacked = self._repack(given)
            state_dict = state_dict | {prefix + name: repacked[name] for name in given}
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _problem(self, name: str, tensor: Any) -> str | None:
        """Copying would cast values to codes without a word, and a prepared parameter's own shape is no guide."""
        held = self._parameters[name]
        assert held is not None
        shape, dtype = held.shape, held.dtype
        if self._format == "mxfp4_packed" and not name.endswith("_bias"):
            count, outputs, inputs = named_projections(self._routed())[name.rpartition("_")[0]].shape
            pairs = (GROUP // 2,) if name.endswith("_blocks") else ()
            shape, dtype = torch.Size((count, outputs, inputs // GROUP, *pairs)), torch.uint8
        if not isinstance(tensor, torch.Tensor):
            return f"{name}: expected a tensor, got {type(tensor).__name__}"
        is_e8m0_scale = tensor.dtype == torch.float8_e8m0fnu and name.endswith("_scale_inv")
        are_codes = dtype.itemsize == 1 or (tensor.itemsize == 1 and not is_e8m0_scale)
        if tensor.shape != shape or (are_codes and tensor.dtype != dtype):
            return f"{name}: expected {dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
        return None

    def _repack(self, given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        held = self._routed()
        device = None if held.down.data.is_meta else held.down.data.device  # `assign=True` fills a module on meta
        tensors = {name: tensor.to(device) for name, tensor in given.items()}
        if len(tensors) < len(self._parameters):
            tensors = _tensors_of(unprepare(held)) | tensors
        options = self._options | {"layout": "interleaved"} if self._is_deinterleaved else self._options
        return _tensors_of(pack(Experts(*self._weights(tensors, "mxfp4"), **options)))


def check_format(experts: Experts, format: str) -> None:
    """That the experts can be quantised to it."""
    check_choice("format", format, ("fp8_block", "mxfp4"))
    sizes = experts.down.shape[1:]
    if format == "mxfp4" and any(size % GROUP for size in sizes):
        raise bad_value("format", f"'mxfp4' only for sizes that are multiples of {GROUP}", f"it for {list(sizes)}")


def lora_of(adapter: Any, name: str) -> Lora | None:
    if adapter is None or name not in adapter:
        return None
    factors = adapter[name]
    return Lora(factors.a, factors.b, factors.scale)


def named_projections(experts: Experts) -> dict[str, Weight]:
    """The weights by the names that checkpoints give them, with down last."""
    gate_up = experts.gate_up
    if isinstance(gate_up, tuple):
        return {"gate_proj": gate_up[0], "up_proj": gate_up[1], "down_proj": experts.down}
    return {"up_proj" if experts.layout == "up" else "gate_up_proj": gate_up, "down_proj": experts.down}


def _options_of(experts: Experts) -> dict[str, Any]:
    return {name: getattr(experts, name) for name in ("activation", "layout", "weight_on", "rounding")}


def _tensors_of(experts: Experts) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor | None] = {}
    for name, weight in named_projections(experts).items():
        data, scale = _SUFFIXES[weight.format]
        tensors[name + data] = weight.data.unflatten(2, (-1, GROUP // 2)) if weight.format == "mxfp4" else weight.data
        tensors |= {f"{name}{scale}": weight.scale, f"{name}_bias": weight.bias}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
