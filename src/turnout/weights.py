"""The experts' weights, and which experts they are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import torch

from .activations import Activation
from .errors import bad_type, bad_value, check_choice, check_int, check_tensor, check_type, plain
from .formats import DENSE, FORMATS, dense, strips
from .formats.parts import Block, Parts, Shape
from .routing import MAX_EXPERTS

LAYOUTS = ("gate_up", "up_gate", "interleaved", "up")
# Within one expert's matrix, and within a tile of rows, kernels count in int32.
MAX_SIDE = 2**20
MAX_MATRIX = 2**31


@dataclass(frozen=True, eq=False)
class Lora:
    """A low-rank side path of one projection, which adds `scale * x @ a[e].T @ b[e].T` to expert e's product.

    Args:
        a: [E, rank, in], in bf16, fp16 or fp32 whatever the weight's format. Products take it in the dtype of x.
        b: [E, out, rank], likewise. Its rows are in the order of the weight's.
        scale: `lora_alpha / rank` in PEFT's terms.
    """

    a: torch.Tensor
    b: torch.Tensor
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_tensor("a", self.a, ("E", "rank", "in"), dense.DTYPES)
        experts, rank, _ = self.a.shape
        check_tensor("b", self.b, (experts, "out", rank), dense.DTYPES, self.a.device)
        if rank == 0:
            raise bad_value("a", "a rank of at least 1", list(self.a.shape))
        if not isinstance(self.scale, int | float) or not -math.inf < self.scale < math.inf:
            raise bad_value("scale", "a finite number", repr(self.scale))
        object.__setattr__(self, "scale", plain(self.scale))


@dataclass(frozen=True, eq=False)
class Weight:
    """One projection of every expert, [E, out, in]. It wraps the tensors without a copy.

    Args:
        data: the values or codes. Pass input-major storage as its `.mT` view.
        format: the name of a format. docs/formats.md says which of the next three each has, and in what shape.
        scale: multiplies the codes of a block.
        zero_point: is subtracted from them first.
        global_scale: multiplies a whole output.
        bias: [E, out].
        block: the outputs and inputs that share a scale. None for either stands for all of them.
        lora: a side path that is added to the product. It is never merged into `data`.
    """

    data: torch.Tensor
    format: str = DENSE
    _: KW_ONLY
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    block: Block | None = None
    lora: Lora | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format, FORMATS)
        format = FORMATS[self.format]
        for name, tensor in ("scale", self.scale), ("zero_point", self.zero_point), ("global_scale", self.global_scale):
            if tensor is not None and name not in format.SUFFIXES:
                raise bad_value(name, f"None for {self.format} weights", "a tensor")
        data, scale, _, global_scale, block = format.wrap(self.parts)
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "global_scale", global_scale)
        object.__setattr__(self, "block", block)
        experts, outputs, inputs = self.shape
        if 0 in (experts, outputs, inputs):
            raise bad_value("data", "at least one expert, output and input", list(self.shape))
        if outputs > MAX_SIDE or inputs > MAX_SIDE or outputs * inputs > MAX_MATRIX:
            expected = f"at most {MAX_SIDE} outputs and inputs, and {MAX_MATRIX} values for each expert"
            raise bad_value("data", expected, list(self.shape))
        if self.bias is not None:
            check_tensor("bias", self.bias, (experts, outputs), dense.DTYPES, data.device)
        if self.lora is not None:
            check_type("lora", self.lora, Lora)
            check_tensor("lora.a", self.lora.a, (experts, "rank", inputs), dense.DTYPES, data.device)
            check_tensor("lora.b", self.lora.b, (experts, outputs, self.lora.a.shape[1]), dense.DTYPES, data.device)

    @property
    def shape(self) -> Shape:
        """Experts, outputs and inputs, however they are stored."""
        return FORMATS[self.format].shape(self.data)

    @property
    def is_quantized(self) -> bool:
        return self.format != DENSE

    @property
    def parts(self) -> Parts:
        """What the format stores: all but the bias and LoRA."""
        return Parts(self.data, self.scale, self.zero_point, self.global_scale, self.block)

    def with_parts(self, parts: Parts, **changes: Any) -> "Weight":
        return replace(self, **parts._asdict(), **changes)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor that it holds, by name. Experts are the first axis of each."""
        found = {"data": self.data}
        if self.scale is not None:  # spelt out, as this runs on every call
            found["scale"] = self.scale
        if self.zero_point is not None:
            found["zero_point"] = self.zero_point
        if self.global_scale is not None:
            found["global_scale"] = self.global_scale
        if self.bias is not None:
            found["bias"] = self.bias
        if self.lora is not None:
            found["lora.a"], found["lora.b"] = self.lora.a, self.lora.b
        return found

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Weight":
        """The weight with `function` applied to each of its tensors, in the order of `tensors`."""
        parts, bias = self.parts.map(function), None if self.bias is None else function(self.bias)
        lora = self.lora and Lora(function(self.lora.a), function(self.lora.b), self.lora.scale)
        return self.with_parts(parts, bias=bias, lora=lora)

    def decode(self, expert: int, dtype: torch.dtype) -> torch.Tensor:
        """One expert's values [out, in], rounded once to `dtype`, without the bias and LoRA."""
        parts, format = self.parts.map(lambda tensor: tensor[expert, None]), FORMATS[self.format]
        if not strips.is_deinterleaved(self.data):
            return format.decode(parts, dtype)[0]
        return strips.interleave(format.decode(parts._replace(data=parts.data.flatten(1, 2)), dtype))[0]


def from_parts(parts: Parts, format: str, **additions: Any) -> Weight:
    return Weight(format=format, **parts._asdict(), **additions)


@dataclass(frozen=True, eq=False, kw_only=True)
class Placement:
    """Which of the router's `total` experts are held here: a run from `offset` on, or those that `map` names.

    `map` is an integer tensor [total] with each expert's local index, or -1 where it is held elsewhere.

    `parallel.shard` also sets the last two. `channels` is the first intermediate channel held, one past the last, and
    how many the layer has. `adds_shared` is false on all shares but one, so that their results add up to the layer's.
    """

    total: int | None = None
    offset: int = 0
    map: torch.Tensor | None = None
    channels: tuple[int, int, int] | None = None
    adds_shared: bool = True

    def __post_init__(self) -> None:
        if self.map is not None:
            check_tensor("map", self.map, (self.total or "total",), (torch.int32, torch.int64))
            check_choice("offset (with a map)", self.offset, (0,))
            object.__setattr__(self, "total", len(self.map))
        check_int("total", self.total, 1, MAX_EXPERTS)
        check_int("offset", self.offset, 0)
        check_type("adds_shared", self.adds_shared, bool)


class Rows(NamedTuple):
    """Rows first, first + step, ... of a weight: the one form to which every gate layout reduces."""

    weight: Weight
    first: int = 0
    step: int = 1


@dataclass(frozen=True, eq=False, init=False)
class Experts:
    """The experts of one layer.

    Args:
        gate_up: [E, 2I, H], or a pair (gate, up) of [E, I, H]. A plain tensor is a dense `Weight`.
        down: [E, H, I].
        activation: a name, or an `Activation`.
        layout: the rows of a single `gate_up` are "gate_up", "up_gate", "interleaved" (gate, up, gate, ...) or,
            for [E, I, H] with no gate, "up".
        weight_on: the route's weight multiplies the expert's "output" (the default), "intermediate" or "input".
        placement: which of the router's experts these are; all of them unless given.
        shared: one more expert (E = 1, in any format and size) that every token passes through.
        rounding: "deepseek_v4" rounds where that model's own code does, which weights the intermediate, and
            adds the experts in ascending id.
        activation_table: fp32 [E, 3], each expert's own limit, alpha and beta for the "gpt_oss" activation, which is
            `gate * sigmoid(alpha * gate) * (up + beta)`. Kernels read it on the device. For inference only.
    """

    gate_up: Weight | tuple[Weight, Weight]
    down: Weight
    activation: Activation
    layout: str
    weight_on: str
    placement: Placement | None
    shared: "Experts | None"
    rounding: str | None
    activation_table: torch.Tensor | None

    def __init__(
        self,
        gate_up: Weight | torch.Tensor | tuple[Weight | torch.Tensor, Weight | torch.Tensor],
        down: Weight | torch.Tensor,
        *,
        activation: Activation | str = "silu",
        layout: str = "gate_up",
        weight_on: str | None = None,
        placement: Placement | None = None,
        shared: "Experts | None" = None,
        rounding: str | None = None,
        activation_table: torch.Tensor | None = None,
    ) -> None:
        if isinstance(gate_up, tuple | list):
            if len(gate_up) != 2:
                raise bad_value("gate_up", "one weight or a pair (gate, up)", f"{len(gate_up)} of them")
            gate_up = (as_weight("gate_up", gate_up[0]), as_weight("gate_up", gate_up[1]))
        else:
            gate_up = as_weight("gate_up", gate_up)
        if weight_on is None:
            weight_on = "intermediate" if rounding == "deepseek_v4" else "output"
        for name, value in (
            ("gate_up", gate_up),
            ("down", as_weight("down", down)),
            ("activation", activation if isinstance(activation, Activation) else Activation(activation)),
            ("layout", layout),
            ("weight_on", weight_on),
            ("placement", placement),
            ("shared", shared),
            ("rounding", rounding),
            ("activation_table", activation_table),
        ):
            object.__setattr__(self, name, value)
        self._check_options()
        self._check_weights()
        check_placement(placement, self.num_experts, self.down.data.device)
        self._check_shared()

    @property
    def num_experts(self) -> int:
        """How many are held here."""
        return self.down.shape[0]

    @property
    def total_experts(self) -> int:
        """How many the router chooses among."""
        return (self.placement and self.placement.total) or self.num_experts

    @property
    def hidden_size(self) -> int:
        return self.down.shape[1]

    @property
    def intermediate_size(self) -> int:
        return self.down.shape[2]

    def tensors(self) -> list[torch.Tensor]:
        """Every tensor that they hold, the shared expert's too."""
        found = [] if self.shared is None else self.shared.tensors()
        for weight in projections(self):
            found += weight.tensors().values()
        if self.activation_table is not None:
            found.append(self.activation_table)
        if self.placement is not None and self.placement.map is not None:
            found.append(self.placement.map)
        return found

    def map(self, function: Callable[[Weight], Weight]) -> "Experts":
        """The experts with `function` applied to each weight, the shared expert's too; themselves if none changes."""
        before = projections(self)
        after, shared = [function(weight) for weight in before], self.shared and self.shared.map(function)
        if shared is self.shared and all([new is old for new, old in zip(after, before, strict=True)]):
            return self
        return with_projections(self, after, shared=shared)

    def _check_options(self) -> None:
        check_choice("layout", self.layout, ("gate_up",) if isinstance(self.gate_up, tuple) else LAYOUTS)
        check_choice("weight_on", self.weight_on, ("output", "intermediate", "input"))
        check_choice("rounding", self.rounding, (None, "deepseek_v4"))
        if self.rounding == "deepseek_v4" and self.weight_on != "intermediate":
            raise bad_value("weight_on", "'intermediate' with rounding='deepseek_v4'", repr(self.weight_on))
        if self.layout == "up" and (self.activation.name == "gpt_oss" or self.activation.limit is not None):
            raise bad_value("activation", "one that needs no gate, with layout='up'", self.activation)
        if (table := self.activation_table) is not None:
            check_choice("activation (with an activation_table)", self.activation.name, ("gpt_oss",))
            check_tensor("activation_table", table, (self.num_experts, 3), (torch.float32,), self.down.data.device)
            if not table.is_contiguous():
                raise bad_value("activation_table", "a contiguous tensor", f"strides {table.stride()}")

    def _check_weights(self) -> None:
        down = self.down
        experts, hidden, intermediate = down.shape
        if experts > MAX_EXPERTS:
            raise bad_value("down", f"at most {MAX_EXPERTS} experts", experts)
        weights = self.gate_up if isinstance(self.gate_up, tuple) else (self.gate_up,)
        rows = intermediate if len(weights) == 2 or self.layout == "up" else 2 * intermediate
        for weight in weights:
            if (weight.format, weight.data.dtype) != (down.format, down.data.dtype):
                expected, got = (f"{w.format} in {w.data.dtype}" for w in (down, weight))
                raise bad_type("gate_up", f"{expected}, as down is", got)
            if weight.shape != (experts, rows, hidden):
                expected = f"shape {[experts, rows, hidden]} to go with down's {list(down.shape)}"
                raise bad_value("gate_up", expected, list(weight.shape))
            if weight.data.device != down.data.device:
                raise bad_value("gate_up", f"device {down.data.device}, as down has", weight.data.device)
            if strips.is_deinterleaved(weight.data):
                check_choice("layout (for weights that were prepared interleaved)", self.layout, ("interleaved",))
        if weights[0].block != weights[-1].block:
            raise bad_value("gate_up", "one block size", f"{weights[0].block} and {weights[-1].block}")

    def _check_shared(self) -> None:
        shared = self.shared
        if shared is None:
            return
        check_type("shared", shared, Experts)
        if shared.total_experts != 1 or shared.shared is not None:
            raise bad_value("shared", "a single expert with no shared one of its own", f"{shared.total_experts}")
        if shared.hidden_size != self.hidden_size:
            raise bad_value("shared", f"hidden size {self.hidden_size}", shared.hidden_size)
        if shared.down.data.device != self.down.data.device:
            raise bad_value("shared", f"device {self.down.data.device}", shared.down.data.device)


def check_placement(placement: Placement | None, num_experts: int, device: torch.device) -> None:
    if placement is None:
        return
    check_type("placement", placement, Placement)
    assert placement.total is not None
    if placement.map is not None:
        if placement.map.device != device:
            raise bad_value("placement", f"a map on {device}", placement.map.device)
    elif placement.offset + num_experts > placement.total:
        got = f"offset {placement.offset} of {placement.total}"
        raise bad_value("placement", f"room for the {num_experts} experts held here", got)


def as_weight(name: str, value: Weight | torch.Tensor) -> Weight:
    if isinstance(value, Weight):
        return value
    check_tensor(name, value, ("E", "out", "in"), dense.DTYPES)
    return Weight(value)


def projections(experts: Experts) -> tuple[Weight, ...]:
    """The one or two weights before the activation, and then `down`."""
    gate_up = experts.gate_up
    return (*gate_up, experts.down) if isinstance(gate_up, tuple) else (gate_up, experts.down)


def with_projections(experts: Experts, weights: Sequence[Weight], **changes: Any) -> Experts:
    gate_up = (weights[0], weights[1]) if len(weights) == 3 else weights[0]
    return replace(experts, gate_up=gate_up, down=weights[-1], **changes)


def in_stored_order(weight: Weight) -> Weight:
    """A deinterleaved weight with its even rows first. The bias and LoRA follow as copies, which autograd sees."""
    if not strips.is_deinterleaved(weight.data):
        return weight
    bias = None if weight.bias is None else strips.deinterleave(weight.bias)
    lora = weight.lora and Lora(weight.lora.a, strips.deinterleave(weight.lora.b), weight.lora.scale)
    return replace(weight, data=weight.data.flatten(1, 2), bias=bias, lora=lora)


def experts_in_stored_order(experts: Experts) -> Experts:
    """The same layer, for steps that take gate and up as one product."""
    shared, gate_up = experts.shared and experts_in_stored_order(experts.shared), experts.gate_up
    if isinstance(gate_up, Weight) and strips.is_deinterleaved(gate_up.data):
        return replace(experts, gate_up=in_stored_order(gate_up), layout="gate_up", shared=shared)
    return experts if shared is experts.shared else replace(experts, shared=shared)


def has_lora(experts: Experts) -> bool:
    for weight in projections(experts):
        if weight.lora is not None:
            return True
    return experts.shared is not None and has_lora(experts.shared)


def gate_and_up(experts: Experts) -> tuple[Rows | None, Rows]:
    """Where the I gate rows and the I up rows lie. There is no gate with layout "up"."""
    weight = experts.gate_up
    if isinstance(weight, tuple):
        return Rows(weight[0]), Rows(weight[1])
    if experts.layout == "up":
        return None, Rows(weight)
    if strips.is_deinterleaved(weight.data):
        return Rows(_alternate_rows(weight, 0)), Rows(_alternate_rows(weight, 1))
    if experts.layout == "interleaved":
        return Rows(weight, 0, 2), Rows(weight, 1, 2)
    first, second = Rows(weight), Rows(weight, experts.intermediate_size)
    return (first, second) if experts.layout == "gate_up" else (second, first)


def _alternate_rows(weight: Weight, first: int) -> Weight:
    bias = None if weight.bias is None else weight.bias[:, first::2]
    lora = weight.lora and replace(weight.lora, b=weight.lora.b[:, first::2])
    return weight.with_parts(strips.half_of(weight.parts, first), bias=bias, lora=lora)
