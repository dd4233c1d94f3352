"""The whole block as a module: the router's projection, the experts, and the load-balancing loss."""

from collections.abc import Mapping
from typing import Any, Self

import torch

from ..activations import Activation
from ..backends.torch.scores import SCORES
from ..checkpoints.layer import LoadedLayer, moe_arguments, project
from ..errors import bad_type, bad_value, check_choice, check_int, check_tensor, check_type
from ..formats import dense
from ..functional import apply_experts, moe, route
from ..routing import MAX_EXPERTS, Router
from ..tracing import refuse_jit_trace
from ..weights import Experts, Weight
from .attachments import is_watched
from .experts import ExpertsModule
from .fitting import all_or_nothing
from .members import children_of
from .pinned import PinnedDtypes

_CHOICE_BIAS = "e_score_correction_bias"


class MoE(torch.nn.Module):
    """A Mixture-of-Experts block with new weights, initialised as those of `torch.nn.Linear` are.

    Args:
        gated: whether the experts have a gate.
        bias: whether the experts and the router have biases.
        choice_bias: adds the buffer `gate.e_score_correction_bias`, for choosing experts but not for weighing them.
        shared_size: the intermediate size of a shared expert, if there is to be one.
    """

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
                return torch.empty(shape, device=device, dtype=dtype).uniform_(-(inputs**-0.5), inputs**-0.5)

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

    def forward(
        self,
        x: torch.Tensor,
        *,
        token_ids: torch.Tensor | None = None,
        return_loss: bool = False,
        mask: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        """The output for x [..., H], in its shape. The logits are computed in fp32.

        Args:
            token_ids: [...], for a layer that chooses its experts by token id.
            return_loss: return (output, load-balancing loss). The loss is E times the sum, over experts, of the share
                of the routes times the mean share of the score. It is 1 when either is even.
            mask: bool [...]; the loss counts only tokens where it is true.
            options: those of `apply_experts`.
        """
        refuse_jit_trace()
        check_type("x", x, torch.Tensor)
        if x.ndim == 0:
            raise bad_value("x", "shape [..., H]", [])
        if mask is not None:
            check_choice("return_loss (with a mask)", return_loss, (True,))
            check_tensor("mask", mask, x.shape[:-1], (torch.bool,), x.device)
        if token_ids is not None:
            check_tensor("token_ids", token_ids, x.shape[:-1], (torch.int32, torch.int64), x.device)
            token_ids = token_ids.reshape(-1)

        # A part is called only if something is attached to it, as one call of `moe` is faster.
        parts = children_of(self)
        gates = _if_watched(parts["gate"]), _if_watched(parts.get("shared_expert_gate"))
        calls_experts = is_watched(parts["experts"], ExpertsModule)  # type: ignore[arg-type]
        arguments = moe_arguments(self._as_layer(), x.reshape(-1, x.shape[-1]), token_ids, *gates)
        if not return_loss and not calls_experts:
            return moe(**arguments, **options).view(x.shape)

        rows, experts, shared_scale = (arguments.pop(name, None) for name in ("x", "experts", "shared_scale"))
        routing = route(**arguments, backend=options.get("backend"))
        if calls_experts:
            options = {"out_dtype": None, "shared_scale": shared_scale, **options}
            y = self.experts(rows, routing.expert_ids, routing.weights, **options).view(x.shape)
        else:
            y = apply_experts(rows, routing, experts, shared_scale=shared_scale, **options).view(x.shape)
        return (y, _balance_loss(arguments["logits"], routing.expert_ids, self.router, mask)) if return_loss else y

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

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return project(x.float(), self.weight, self.bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _CHOICE_BIAS and isinstance(value, torch.Tensor) and value.dtype != torch.float32:
            value = value.detach().float()
        super().__setattr__(name, value)

    def choice_bias(self) -> torch.Tensor | None:
        return self._checked(_CHOICE_BIAS)

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(*args)
        self.e_score_correction_bias = self.e_score_correction_bias  # loading by swapping goes past `__setattr__`


def _if_watched(gate: torch.nn.Module | None) -> torch.nn.Module | None:
    return gate if gate is not None and is_watched(gate, _LogitProjection) else None


def _balance_loss(logits: torch.Tensor, ids: torch.Tensor, router: Router, mask: torch.Tensor | None) -> torch.Tensor:
    tokens, count = logits.shape
    kept = logits.new_ones(tokens, 1, dtype=torch.bool) if mask is None else mask.reshape(-1, 1)
    logits = logits.where(kept, 0)  # padding may be NaN
    scores = SCORES[router.score].log(logits).softmax(1).where(kept, 0).sum(0) / kept.sum().clamp(min=1)

    counted = (kept & (ids >= 0)).flatten().int()
    routes = counted.new_zeros(count).scatter_add(0, ids.flatten().clamp(min=0).long(), counted)
    return count * (scores * routes).sum() / routes.sum().clamp(min=1)
