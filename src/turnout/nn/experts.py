"""An `Experts` as a module: its tensors are parameters, named and saved as checkpoints have them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import torch

from ..convert.prepare import pack, prepare, unprepare
from ..convert.quantization import quantize
from ..errors import bad_value, check_choice, check_type
from ..formats import FORMATS, PACKED, QUANTIZED, STORED, stored_name
from ..functional import apply_experts
from ..routing import Routing
from ..tracing import refuse_jit_trace
from ..weights import Experts, Lora, Weight, has_lora, projections
from .distributed import is_sharded, on_shards, spare_pinned_dtypes
from .hosts import Loras
from .members import children_of
from .pinned import PinnedDtypes

_FROZEN = (*QUANTIZED, *PACKED)
BlockOption = tuple[int | None, int | None] | None
_saves_prepared = ContextVar("saves_prepared", default=True)


class ExpertsModule(PinnedDtypes):
    """Holds `experts` without a copy. Dense weights are trained, and quantised ones are frozen with their biases.

    The state dict has checkpoint layout whether or not the module is prepared, and loading one writes in place.
    """

    shared: "ExpertsModule | None"
    _format: str

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        check_type("experts", experts, Experts)
        if has_lora(experts):
            raise bad_value("experts", "weights without LoRA, which `add_lora` adds to a module", "some with it")
        if experts.activation_table is not None:
            raise NotImplementedError("A module is not built for experts with an activation_table")
        self._placement = experts.placement
        self._names: tuple[str, ...] = ()
        self._hold(experts)
        self.shared = None if experts.shared is None else ExpertsModule(experts.shared)
        self.register_buffer("placement_map", getattr(experts.placement, "map", None))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._format in _FROZEN:
            spare_pinned_dtypes()

    def forward(
        self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor, *, loras: Loras | None = None
    ) -> torch.Tensor:
        """`apply_experts` for x [T, H], and ids and weights [T, K]. The result has the dtype of x."""
        refuse_jit_trace()
        return apply_experts(x, Routing(expert_ids, weights), self.as_experts(loras), out_dtype=x.dtype)

    def as_experts(self, loras: Loras | None = None) -> Experts:
        """The parameters as they are now, LoRA included, for the functional API. PEFT's layers pass `loras`."""
        if self._format in _FROZEN and (parametrized := children_of(self).get("parametrizations")):
            _refuse_parametrized_codes([name for name in parametrized if self.pins(name)])  # type: ignore[attr-defined]
        placement = self._placement
        if placement is not None and placement.map is not None:
            placement = replace(placement, map=self._checked("placement_map"))
        shared = None if self.shared is None else self.shared.as_experts()
        weights = self._weights(self._tensors(), self._format, loras_of(self, loras))
        return Experts(*weights, placement=placement, shared=shared, **self._options)

    def on_meta(self) -> Experts:
        """The routed experts' sizes and format, however their tensors are sharded."""
        return self._experts_of({name: _on_meta(tensor) for name, tensor in self._tensors().items()}, self._format)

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

    def quantize(self, format: str, *, block: BlockOption = None, zero_point: bool = False) -> Self:
        """Rounds the routed experts as `turnout.quantize` does, in place, unless they are stored that way already.

        With neither option, any block and zero points of that format are kept.
        """
        if needs_rounding(self._routed(), format, block, zero_point):
            source = unprepare(self._routed())
            self._hold(source.map(lambda weight: quantize(weight, format, block=block, zero_point=zero_point)))
        return self

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.on_meta().down.shape
        return f"{count} experts, {hidden} x {intermediate}, {self._format}, {self._options['activation'].name}"

    def _routed(self) -> Experts:
        """Without the shared expert, the placement and LoRA, for converting them."""
        if any(map(is_sharded, self._tensors().values())):
            raise NotImplementedError("These experts are sharded: quantise or prepare them before fully_shard")
        return self._experts_of(self._tensors(), self._format)

    def _experts_of(self, tensors: dict[str, torch.Tensor], format: str) -> Experts:
        return Experts(*self._weights(tensors, format, {}), **self._options)

    def _saved(self) -> dict[str, torch.Tensor]:
        """The state dict's names, shapes and dtypes, to which a prepared parameter's own are no guide."""
        return _tensors_of(unprepare(self.on_meta())) if self._format in PACKED else self._tensors()

    def _unpacked(self) -> dict[str, torch.Tensor]:
        return on_shards(lambda held: _tensors_of(unprepare(self._experts_of(held, self._format))), self._tensors())

    def _tensors(self) -> dict[str, torch.Tensor]:
        """Read as attributes, since FSDP and parametrisations put other tensors in the parameters' place."""
        return {name: self._checked(name) for name in self._names}

    def _weights(self, tensors: Any, format: str, loras: Loras) -> tuple[Any, Weight]:
        """`gate_up` and `down`."""
        weights = []
        for name, block in self._blocks.items():
            parts = {field: tensors.get(name + suffix) for field, suffix in FORMATS[format].SUFFIXES.items()}
            bias, lora = tensors.get(name + "_bias"), loras.get(name)
            weights.append(Weight(format=format, **parts, bias=bias, block=block, lora=lora))
        return weights[0] if len(weights) == 2 else (weights[0], weights[1]), weights[-1]

    def _become(self, experts: Experts) -> Self:
        if experts.down.format != self._format:
            self._hold(experts)
        return self

    def _hold(self, experts: Experts) -> None:
        before, tensors = {name: getattr(self, name) for name in self._names}, _tensors_of(experts)
        was_frozen = bool(before) and self._format in _FROZEN
        for name in before:
            delattr(self, name)
        self._format, self._options, self._names = experts.down.format, _options_of(experts), tuple(tensors)
        self._blocks = {name: weight.block for name, weight in named_projections(experts).items()}
        for name, tensor in tensors.items():
            if not (was_frozen and tensor is before.get(name)):  # a bias that was unfrozen goes on training
                held = tensor.contiguous() if 0 in tensor.stride() else tensor  # loading writes to every element
                tensor = torch.nn.Parameter(held.detach(), requires_grad=self._format not in _FROZEN)
            setattr(self, name, tensor)
        self._pinned = {name: tensor.dtype for name, tensor in tensors.items() if _is_exact(name, self._format)}
        for name in self._saved().keys() - tensors.keys():
            setattr(self, name, None)  # distributed checkpoints look up each of the state dict's keys as an attribute
        if self._pinned:
            spare_pinned_dtypes()
        if self._placement is not None and self._placement.map is not None:
            self._pinned["placement_map"] = self._placement.map.dtype

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._format in PACKED:
            for name in self._names:
                del destination[prefix + name]
            if _saves_prepared.get():
                destination.update({prefix + name: each for name, each in self._unpacked().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        saved = self._saved()
        given = {name: state_dict[prefix + name] for name in saved if prefix + name in state_dict}
        exact = {name: saved[name].dtype for name in given if _is_exact(name, self._format)}
        *_, missing, _, errors = rest
        if problems := [text for name in given if (text := _problem(name, given[name], saved[name], name in exact))]:
            errors.extend(prefix + text for text in problems)
            return
        given |= {name: given[name].to(dtype) for name, dtype in exact.items()}  # `assign=True` would not convert
        state_dict = state_dict | {prefix + name: tensor for name, tensor in given.items()}
        if self._format in PACKED:
            missing.extend(prefix + name for name in saved if name not in given)
            others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in saved}
            loaded = self._repack(given, saved) if given else self._tensors()
            state_dict = others | {prefix + name: tensor for name, tensor in loaded.items()}
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _repack(self, given: dict[str, torch.Tensor], names: Collection[str]) -> dict[str, torch.Tensor]:
        held = getattr(self, self._names[0])
        device = None if held.is_meta else held.device  # `assign=True` fills a module on meta
        tensors = {name: tensor.to(device) for name, tensor in given.items()}
        if len(tensors) < len(names):
            tensors = self._unpacked() | tensors
        return on_shards(lambda held: _tensors_of(pack(self._experts_of(held, stored_name(self._format)))), tensors)


@contextmanager
def without_prepared_weights() -> Iterator[None]:
    """Leaves them out of state dicts. Their copy doubles the memory, in vain if only an adapter is saved."""
    token = _saves_prepared.set(False)
    try:
        yield
    finally:
        _saves_prepared.reset(token)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta")


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """DeepSpeed ZeRO-3 leaves a parameter empty between calls."""
    return getattr(tensor, "ds_shape", tensor.shape)


def _refuse_parametrized_codes(names: list[str]) -> None:
    if names:
        raise NotImplementedError(
            f"{names[0]}: a parametrisation would change codes, not values. For PEFT, call "
            "turnout.integrations.transformers.register() before adding the adapter."
        )


def _is_exact(name: str, format: str) -> bool:
    """Whether this tensor holds codes, scales or zero points."""
    return format in _FROZEN and not name.endswith("_bias")


def _problem(name: str, tensor: Any, saved: torch.Tensor, is_exact: bool) -> str | None:
    """Copying would cast values to codes, or round scales, without a word."""
    if not isinstance(tensor, torch.Tensor):
        return f"{name}: expected a tensor, got {type(tensor).__name__}"
    if tensor.shape != saved.shape or not _converts(tensor, saved.dtype, is_exact):
        return f"{name}: expected {saved.dtype} {list(saved.shape)}, got {tensor.dtype} {list(tensor.shape)}"
    return None


def _converts(tensor: torch.Tensor, dtype: torch.dtype, is_exact: bool) -> bool:
    if tensor.dtype == dtype:
        return True
    is_e8m0_scale = is_exact and tensor.dtype == torch.float8_e8m0fnu
    if dtype.itemsize == 1 or (tensor.itemsize == 1 and not is_e8m0_scale):
        return False
    if not is_exact or dtype == torch.float32 or tensor.is_meta:
        return True
    return torch.allclose(tensor.to(dtype).double(), tensor.double(), rtol=0, atol=0, equal_nan=True)


def needs_rounding(experts: Experts, format: str, block: BlockOption, zero_point: bool) -> bool:
    """False if the routed experts are stored that way already. It raises if they cannot be quantised to it."""
    check_choice("format", format, QUANTIZED)
    held = [unprepare(weight.map(_on_meta)) for weight in projections(experts)]
    try:
        wanted = [quantize(weight, format, block=block, zero_point=zero_point) for weight in held]
    except ValueError as error:
        if str(error).startswith(("block", "zero_point")):
            raise
        raise bad_value("format", "one that fits these experts", f"{format!r} ({error})") from error
    if held[0].format != format or (block is None and not zero_point):
        return held[0].format != format
    return any(
        (a.block, a.zero_point is None) != (b.block, b.zero_point is None) for a, b in zip(held, wanted, strict=True)
    )


def loras_of(module: torch.nn.Module, lent: Loras | None = None) -> Loras:
    """The factors that a module of experts holds, or else those that its caller lends it."""
    adapter: Any = children_of(module).get("adapter")
    if adapter is None:
        return lent or {}
    if lent:
        raise bad_value("loras", "none for experts that hold LoRA themselves", list(lent))
    return {name: Lora(factors.a, factors.b, factors.scale) for name, factors in adapter.items()}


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
        parts = STORED[weight.format].as_saved(weight.parts) if weight.format in STORED else weight.parts
        tensors |= {name + suffix: getattr(parts, field) for field, suffix in FORMATS[weight.format].SUFFIXES.items()}
        tensors[f"{name}_bias"] = weight.bias
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
