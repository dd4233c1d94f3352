"""The whole block as a module: the router's projection, the experts, and the load-balancing loss."""

from typing import Any, Self

import torch

from ..activations import Activation
from ..backends.torch.scores import SCORES
from ..checkpoints.layer import LoadedLayer, moe_arguments
from ..errors import bad_value, check_choice, check_int, check_tensor, check_type
from ..formats import dense
from ..functional import apply_experts, moe, route
from ..routing import MAX_EXPERTS, Router
from ..tracing import refuse_jit_trace
from ..weights import Experts, Weight
from .experts import ExpertsModule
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
        self.gate = _Gate(layer.router_weight, layer.router_bias, layer.choice_bias, layer.expert_table)
        self.experts = ExpertsModule(layer.experts)
        self.shared_expert_gate = None if layer.shared_gate is None else _Gate(layer.shared_gate[None])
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

        arguments = moe_arguments(self._as_layer(), x.reshape(-1, x.shape[-1]), token_ids)
        if not return_loss:
            return moe(**arguments, **options).view(x.shape)

        rows, experts, shared_scale = (arguments.pop(name, None) for name in ("x", "experts", "shared_scale"))
        routing = route(**arguments, backend=options.get("backend"))
        y = apply_experts(rows, routing, experts, shared_scale=shared_scale, **options)
        return y.view(x.shape), _balance_loss(arguments["logits"], routing.expert_ids, self.router, mask)

    def _as_layer(self) -> LoadedLayer:
        return LoadedLayer(
            experts=self.experts.as_experts(),
            router=self.router,
            router_weight=self.gate.weight,
            router_bias=self.gate.bias,
            choice_bias=self.gate.choice_bias(),
            expert_table=self.gate.tid2eid,
            shared_gate=None if self.shared_expert_gate is None else self.shared_expert_gate.weight[0],
            expert_scale=self.expert_scale,
            norm_weight=self.norm_weight,
            norm_eps=self.norm_eps,
        )

    def extra_repr(self) -> str:
        return repr(self.router)


class _Gate(PinnedDtypes):
    """Only holds tensors, under the names that checkpoints use."""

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
        self.register_load_state_dict_post_hook(_widen_choice_bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _CHOICE_BIAS and isinstance(value, torch.Tensor) and value.dtype != torch.float32:
            value = value.detach().float()
        super().__setattr__(name, value)

    def choice_bias(self) -> torch.Tensor | None:
        return self._checked(_CHOICE_BIAS)


def _widen_choice_bias(gate: _Gate, incompatible_keys: Any) -> None:
    """Loading by swapping tensors goes past `__setattr__`."""
    gate.e_score_correction_bias = gate.e_score_correction_bias


def _balance_loss(logits: torch.Tensor, ids: torch.Tensor, router: Router, mask: torch.Tensor | None) -> torch.Tensor:
    tokens, count = logits.shape
    kept = logits.new_ones(tokens, 1, dtype=torch.bool) if mask is None else mask.reshape(-1, 1)
    logits = logits.where(kept, 0)  # padding may be NaN
    scores = SCORES[router.score].log(logits).softmax(1).where(kept, 0).sum(0) / kept.sum().clamp(min=1)

    counted = (kept & (ids >= 0)).flatten().int()
    routes = counted.new_zeros(count).scatter_add(0, ids.flatten().clamp(min=0).long(), counted)
    return count * (scores * routes).sum() / routes.sum().clamp(min=1)
