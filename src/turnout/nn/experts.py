"""An `Experts` as a module: its tensors are parameters, named and saved as checkpoints have them."""

from dataclasses import replace
from typing import Any, Self

import torch

from ..convert.prepare import prepare, unprepare
from ..convert.quantization import dequantize, quantize, quantize_into
from ..dispatch.autocast import cast
from ..errors import bad_value, check_choice, check_type
from ..formats import QUANTIZED, dense
from ..functional import apply_experts
from ..routing import Routing
from ..tracing import refuse_jit_trace
from ..unchecked import UncheckedExperts
from ..weights import Experts, Lora, Weight, has_lora, projections
from .attachments import changed_names, refuse_hooks
from .distributed import draw_uniform, expert_group, local, meta_like, on_shards, own_experts, placement_of
from .libraries import Loras
from .members import children_of, has_call_hooks
from .missing_experts import check_routes
from .names import FROZEN, Tensors, named_projections
from .state import SavedExperts

BlockOption = tuple[int | None, int | None] | None
_PARAMETRIZE = "Hook the experts as a whole, or use torch.nn.utils.parametrize."


class ExpertsModule(SavedExperts):
    """Holds `experts` without a copy. Dense weights are trained, and quantised ones are frozen with their biases.

    The state dict has checkpoint layout whether or not the module is prepared, and loading one writes in place.
    """

    shared: "ExpertsModule | None"
    is_parallel = False  # `shard_experts` has spread them over the ranks

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        check_type("experts", experts, Experts)
        if has_lora(experts):
            raise bad_value("experts", "weights without LoRA, which `add_lora` adds to a module", "some with it")
        if experts.activation_table is not None:
            raise NotImplementedError("A module is not built for experts with an activation_table")
        self._placement, self.num_experts = experts.placement, experts.num_experts
        self._hold(experts)
        self.shared = None if experts.shared is None else ExpertsModule(experts.shared)
        self.register_buffer("placement_map", getattr(experts.placement, "map", None))

    def forward(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        loras: Loras | None = None,
        **options: Any,
    ) -> torch.Tensor:
        """`apply_experts` for x [T, H], and ids and weights [T, K]. The result has the dtype of x, unless told."""
        refuse_jit_trace()
        if self.is_parallel:
            return self._across_ranks(x, Routing(expert_ids, weights), self.as_experts(loras), options)
        experts: Any = self._read(loras)
        if experts.placement is None:
            check_routes(self, experts.projections[-1].data.shape[0], expert_ids, weights)
        return apply_experts(x, Routing(expert_ids, weights), experts, **{"out_dtype": x.dtype, **options})

    def _across_ranks(self, x: torch.Tensor, routing: Routing, own: Experts, options: dict[str, Any]) -> torch.Tensor:
        from .. import parallel  # it imports torch.compile, and so Triton

        check_type("x", x, torch.Tensor)
        if x.dtype in dense.DTYPES:  # FSDP2's policy casts only what it manages
            own = own.map(lambda weight: cast(weight, x.dtype))
        group, options = expert_group(self._checked(self._names[0])), {"out_dtype": x.dtype, **options}
        return parallel.apply_experts(x, routing, own, group=group, exchange="all_to_all", **options)

    def as_experts(self, loras: Loras | None = None) -> Experts:
        """The parameters as they are now, LoRA included, for the functional API. PEFT's layers pass `loras`.

        After `shard_experts` it is this rank's share.
        """
        return self._read(loras).build()

    def _read(self, loras: Loras | None) -> UncheckedExperts:
        if self._format in FROZEN and (has_call_hooks(self) or "parametrizations" in children_of(self)):
            _refuse_changed_codes([name for name in changed_names(self) if self.pins(name)])
        placement = self._placement
        if placement is not None and placement.map is not None:
            placement = replace(placement, map=self._checked("placement_map"))
        shared: Any = self.shared
        if shared is not None:
            refuse_hooks(shared, "shared", _PARAMETRIZE)
            shared = shared._read(None)
        tensors, loras = self._tensors(), loras_of(self, loras)
        if self.is_parallel:
            placement = placement_of(tensors[self._names[0]])
            tensors = {name: own_experts(tensor) for name, tensor in tensors.items()}
            loras = {name: Lora(own_experts(each.a), own_experts(each.b), each.scale) for name, each in loras.items()}
        return self._unchecked(tensors, self._format, loras, placement=placement, shared=shared)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws new weights as `torch.nn.Linear` does, the shared expert's too. Quantised ones are rounded."""
        if self.shared is not None:
            self.shared.reset_parameters()
        for name, weight in named_projections(self.on_meta()).items():
            bound = weight.shape[2] ** -0.5
            if weight.is_quantized:
                self._draw_codes(name, weight.shape[1:], bound)
            else:
                draw_uniform(getattr(self, name), bound)
            if weight.bias is not None:
                draw_uniform(getattr(self, f"{name}_bias"), bound)

    def _draw_codes(self, name: str, shape: tuple[int, ...], bound: float) -> None:
        def allocate(held: Tensors) -> Tensors:
            return {name: (first := next(iter(held.values()))).new_empty(len(first), *shape, dtype=torch.bfloat16)}

        codes = self._codes(name)
        own = local(draw_uniform(on_shards(allocate, codes)[name], bound))
        if len(own) and not own.is_meta:
            quantize_into(self._weight(name, {key: local(each) for key, each in codes.items()}, self._format), own)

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

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Self:
        """Makes quantised experts dense again, in place, the shared one too. They train, unless they have LoRA."""
        check_choice("dtype", dtype, dense.DTYPES)
        if self.shared is not None:
            self.shared.dequantize(dtype)
        if self._format in FROZEN:
            self._hold(self._routed().map(lambda weight: Weight(dequantize(weight, dtype=dtype), bias=weight.bias)))
            for parameter in self.parameters(recurse=False):
                parameter.requires_grad_("adapter" not in children_of(self))
        return self

    def extra_repr(self) -> str:
        count, hidden, intermediate = self.on_meta().down.shape
        return f"{count} experts, {hidden} x {intermediate}, {self._format}, {self._options['activation'].name}"


def _refuse_changed_codes(names: list[str]) -> None:
    if names:
        raise NotImplementedError(
            f"{names[0]}: a parametrisation would change codes, not values, and so would pruning. Make the experts "
            "dense first. For PEFT, call turnout.integrations.transformers.register() before adding the adapter."
        )


def needs_rounding(experts: Experts, format: str, block: BlockOption, zero_point: bool) -> bool:
    """False if the routed experts are stored that way already. It raises if they cannot be quantised to it."""
    check_choice("format", format, QUANTIZED)
    held = [unprepare(weight.map(meta_like)) for weight in projections(experts)]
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
    for part in (adapter, *adapter.values()):
        refuse_hooks(part, "adapter", _PARAMETRIZE)
    return {name: Lora(factors.a, factors.b, factors.scale) for name, factors in adapter.items()}
