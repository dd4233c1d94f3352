"""The whole block as a module: the router's projection and the experts."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch

from ..activations import Activation
from ..checkpoints.layer import IDS, LoadedLayer, Projection, block_arguments, moe_arguments
from ..errors import bad_type, bad_value, check_choice, check_int, check_tensor, check_type
from ..formats import dense
from ..functional import apply_experts, moe, moe_block, route, router_logits
from ..routing import MAX_EXPERTS, Router, Routing
from ..tracing import refuse_jit_trace
from ..weights import Experts, Weight
from .atomic_load import all_or_nothing
from .attachments import has_other_forward, is_watched
from .distributed import draw_uniform
from .experts import ExpertsModule
from .members import children_of
from .pinned import PinnedDtypes
from .router_stats import router_stats, tallied

_CHOICE_BIAS = "e_score_correction_bias"


class MoE(torch.nn.Module):
    """A Mixture-of-Experts block with new weights, initialised as those of `torch.nn.Linear` are.

    Args:
        gated: whether the experts have a gate.
        bias: whether the experts and the router have biases.
        choice_bias: adds the buffer `gate.e_score_correction_bias`, for choosing experts but not for weighing them.
        shared_size: the intermediate size of a shared expert, if there is to be one.
    """

    tally: torch.Tensor | None = None  # a `BiasBalancer`'s, whose gradient counts each expert's routes

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        router: Router,
        *,
        activation: Activation | str = "silu",
        gated: bool = True,
        bias: bool = False,
        choice_bias: bool = False,
        shared_size: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_type("router", router, Router)
        check_int("hidden_size", hidden_size, 1)
        check_int("intermediate_size", intermediate_size, 1)
        check_int("num_experts", num_experts, router.top_k, MAX_EXPERTS)
        if shared_size is not None:
            check_int("shared_size", shared_size, 1)
        check_choice("dtype", dtype, (None, *dense.DTYPES))

        def weight(count: int, outputs: int, inputs: int) -> Weight:
            def uniform(*shape: int) -> torch.Tensor:
                return draw_uniform(torch.empty(shape, device=device, dtype=dtype), inputs**-0.5)

            return Weight(uniform(count, outputs, inputs), bias=uniform(count, outputs) if bias else None)

        def experts(count: int, size: int, shared: Experts | None = None) -> Experts:
            gate_up, down = weight(count, 2 * size if gated else size, hidden_size), weight(count, hidden_size, size)
            return Experts(gate_up, down, activation=activation, layout="gate_up" if gated else "up", shared=shared)

        gate = weight(1, num_experts, hidden_size)
        layer = LoadedLayer(
            experts=experts(num_experts, intermediate_size, None if shared_size is None else experts(1, shared_size)),
            router=router,
            router_weight=gate.data[0],
            router_bias=None if gate.bias is None else gate.bias[0],
            choice_bias=torch.zeros(num_experts, device=device, dtype=torch.float32) if choice_bias else None,
        )
        self._hold(layer)

    @classmethod
    def from_layer(cls, layer: LoadedLayer) -> Self:
        """Holds the tensors of what `load_experts` returned, or of a `LoadedLayer` of your own, without a copy."""
        check_type("layer", layer, LoadedLayer)
        module = cls.__new__(cls)
        torch.nn.Module.__init__(module)
        module._hold(layer)
        return module

    def _hold(self, layer: LoadedLayer) -> None:
        self.router = layer.router
        self.gate = _LogitProjection(layer.router_weight, layer.router_bias, layer.choice_bias, layer.expert_table)
        self.experts = ExpertsModule(layer.experts)
        self.shared_expert_gate = None if layer.shared_gate is None else _LogitProjection(layer.shared_gate[None])
        self.expert_scale = None if layer.expert_scale is None else torch.nn.Parameter(layer.expert_scale.detach())
        self.norm_weight = None if layer.norm_weight is None else torch.nn.Parameter(layer.norm_weight.detach())
        self.norm_eps = layer.norm_eps

    def reset_parameters(self) -> None:
        """Draws new weights for all of its parts. With one seed they are the same however the layer is sharded."""
        for part in self.children():
            if hasattr(part, "reset_parameters"):
                part.reset_parameters()  # type: ignore[operator]
        for factor in self.expert_scale, self.norm_weight:
            if factor is not None:
                torch.nn.init.ones_(factor)

    def forward(
        self,
        x: torch.Tensor,
        *,
        token_ids: torch.Tensor | None = None,
        return_loss: bool = False,
        return_stats: bool = False,
        mask: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        """The output for x [..., H], in its shape. The logits are computed in fp32.

        Args:
            token_ids: [...], for a layer that chooses its experts by token id.
            return_loss: return (output, load-balancing loss).
            return_stats: return (output, `RouterStats`), which has that loss, the z-loss, the counts and the logits.
            mask: bool [...]; the losses and the counts, a `BiasBalancer`'s too, take only tokens where it is true.
            options: those of `apply_experts`.
        """
        refuse_jit_trace()
        check_type("x", x, torch.Tensor)
        if x.ndim == 0:
            raise bad_value("x", "shape [..., H]", [])
        if return_stats:
            check_choice("return_loss (with return_stats, which has that loss)", return_loss, (False,))
        if mask is not None:
            if not return_stats and self.tally is None:
                check_choice("return_loss (with a mask)", return_loss, (True,))
            check_tensor("mask", mask, x.shape[:-1], (torch.bool,), x.device)
        if token_ids is not None:
            check_tensor("token_ids", token_ids, x.shape[:-1], IDS, x.device)
            token_ids = token_ids.reshape(-1)

        # A part is called only if something is attached to it, as one call of `moe_block` is faster.
        parts: Any = children_of(self)
        how: dict[str, Any] = {name: options[name] for name in ("batch_invariant", "backend") if name in options}
        gate, shared_gate = _if_watched(parts["gate"], how), _if_watched(parts.get("shared_expert_gate"), how)
        is_hooked = is_watched(parts["experts"], ExpertsModule)
        calls_experts, tally = is_hooked or parts["experts"].is_parallel, self._open_tally()
        needs_routing = return_loss or return_stats or calls_experts or tally is not None
        layer, rows = self._as_layer(), x.reshape(-1, x.shape[-1])
        if not needs_routing and gate is None and shared_gate is None:
            return _shaped(moe_block(**block_arguments(layer, rows, token_ids), **options), x.shape, options)
        arguments = moe_arguments(layer, rows, token_ids, gate, shared_gate, **how)
        if not needs_routing:
            return _shaped(moe(**arguments, **options), x.shape, options)

        rows, experts, shared_scale = (arguments.pop(name, None) for name in ("x", "experts", "shared_scale"))
        routing = route(**arguments, **how)
        ids, weights = routing.expert_ids, routing.weights
        if tally is not None:
            weights = tallied(weights, ids, mask, tally)
        if calls_experts:
            y = self.experts(rows, ids, weights, **{"out_dtype": None, "shared_scale": shared_scale, **options})
        else:
            y = apply_experts(rows, Routing(ids, weights), experts, shared_scale=shared_scale, **options)
        y = _shaped(y, x.shape, options, is_hooked)
        if not (return_loss or return_stats):
            return y
        stats = router_stats(arguments["logits"], ids, self.router, mask)
        return y, stats if return_stats else stats.balance_loss

    def _open_tally(self) -> torch.Tensor | None:
        """None unless this call trains the router."""
        if self.tally is None or not (self.training and torch.is_grad_enabled() and self.gate.weight.requires_grad):
            return None
        return self.tally

    @property
    def dummy_inputs(self) -> dict[str, torch.Tensor]:
        """An example of `forward`'s arguments, for `turnout.warmup`. Its rows have the dtype of the router's weight."""
        weight = self.gate.weight
        example = {"x": torch.zeros(2, weight.shape[1], dtype=weight.dtype)}
        return example if self.gate.tid2eid is None else example | {"token_ids": torch.zeros(2, dtype=torch.int64)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Dense weights are rounded into quantised experts. If this raises, the experts are as they were."""
        with all_or_nothing(self):
            return super().load_state_dict(state_dict, strict, assign)

    def _as_layer(self) -> LoadedLayer:
        parts: Any = children_of(self)
        gate, shared_gate = parts["gate"], parts.get("shared_expert_gate")
        if not hasattr(gate, "choice_bias"):
            raise bad_type("gate", "the layer's own module, with a hook to change its logits", type(gate).__name__)
        return LoadedLayer(
            experts=parts["experts"].as_experts(),
            router=self.router,
            router_weight=gate.weight,
            router_bias=gate.bias,
            choice_bias=gate.choice_bias(),
            expert_table=gate.tid2eid,
            shared_gate=None if shared_gate is None else shared_gate.weight[0],
            expert_scale=self.expert_scale,
            norm_weight=self.norm_weight,
            norm_eps=self.norm_eps,
        )

    def extra_repr(self) -> str:
        return repr(self.router)


class _LogitProjection(PinnedDtypes):
    """A projection to logits in fp32, with the router's other tensors, under the names that checkpoints use."""

    e_score_correction_bias: torch.Tensor | None
    tid2eid: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        choice_bias: torch.Tensor | None = None,
        expert_table: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight.detach())
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach())
        self._pinned = {_CHOICE_BIAS: torch.float32}  # its steps are far below what bf16 resolves
        if expert_table is not None:
            self._pinned["tid2eid"] = expert_table.dtype
        self.register_buffer(_CHOICE_BIAS, None)
        self.e_score_correction_bias = choice_bias
        self.register_buffer("tid2eid", expert_table)

    def reset_parameters(self) -> None:
        for tensor in self.weight, self.bias:
            if tensor is not None:
                draw_uniform(tensor, self.weight.shape[1] ** -0.5)
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias.zero_()

    def forward(self, x: torch.Tensor, **options: Any) -> torch.Tensor:
        logits = router_logits(x.reshape(-1, x.shape[-1]), self.weight, self.bias, **options)
        return logits if x.ndim == 2 else logits.view(*x.shape[:-1], logits.shape[1])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _CHOICE_BIAS and isinstance(value, torch.Tensor) and value.dtype != torch.float32:
            value = value.detach().float()
        super().__setattr__(name, value)

    def choice_bias(self) -> torch.Tensor | None:
        return self._checked(_CHOICE_BIAS)

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(*args)
        self.e_score_correction_bias = self.e_score_correction_bias  # loading by swapping goes past `__setattr__`


def _if_watched(gate: torch.nn.Module | None, options: dict[str, Any]) -> Projection | None:
    """A `forward` of the user's own gets nothing but the rows, and those in fp32."""
    if gate is None or not is_watched(gate, _LogitProjection):
        return None
    return (lambda rows: gate(rows.float())) if has_other_forward(gate, _LogitProjection) else partial(gate, **options)


def _shaped(y: torch.Tensor, shape: torch.Size, options: dict[str, Any], is_hooked: bool = False) -> torch.Tensor:
    """In training it is no view: FSDP2 hooks a module's output, and changing a view in place would drop that hook."""
    if not y.requires_grad or options.get("out") is not None:
        return y.view(shape)
    # As `torch.matmul` does with a result that nothing else refers to. What a hook returns may be saved for autograd.
    return y.view(shape).clone() if is_hooked else torch.ops.aten._unsafe_view.default(y, shape)
