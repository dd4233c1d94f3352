"""A whole MoE block as a record: the router's projection beside the experts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import bad_value, check_tensor
from ..formats import dense
from ..functional import moe
from ..routing import Router
from ..weights import Experts

IDS = (torch.int32, torch.int64)
Projection = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedLayer:
    """A model's MoE block. Call it to run all of it, or hand its parts to `moe`.

    Attributes:
        router_weight, router_bias: [E, H] and [E]; the logits are `linear(x, router_weight, router_bias)`.
        choice_bias: [E], added to the scores for the choice only.
        expert_table: [vocabulary, K], in layers that choose by token id: `expert_ids=expert_table[token_ids]`.
        shared_gate: [H], where the shared expert is gated: `shared_scale=sigmoid(x @ shared_gate)`.
        expert_scale: [E], which multiplies the routes' weights.
        norm_weight, norm_eps: [H] and a number, where the block begins with an RMS norm. The router then takes
            `rms_norm(x, eps=norm_eps)`, and the experts take that times `norm_weight`.
    """

    experts: Experts
    router: Router
    router_weight: torch.Tensor
    router_bias: torch.Tensor | None = None
    choice_bias: torch.Tensor | None = None
    expert_table: torch.Tensor | None = None
    shared_gate: torch.Tensor | None = None
    expert_scale: torch.Tensor | None = None
    norm_weight: torch.Tensor | None = None
    norm_eps: float = 1e-6

    def __call__(self, x: torch.Tensor, *, token_ids: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
        """The block's output for x [T, H], with logits in fp32. `options` go to `moe`."""
        return moe(**moe_arguments(self, x, token_ids), **options)


def moe_arguments(
    layer: LoadedLayer,
    x: torch.Tensor,
    token_ids: torch.Tensor | None,
    gate: Projection | None = None,
    shared_gate: Projection | None = None,
) -> dict[str, Any]:
    """The gates, if given, compute the logits in fp32 in the place of the layer's own tensors."""
    hidden = layer.experts.hidden_size
    check_tensor("router_weight", layer.router_weight, (layer.experts.total_experts, hidden), dense.DTYPES)
    check_tensor("x", x, ("T", hidden), dense.DTYPES, layer.router_weight.device if gate is None else None)
    exact = x.float()
    with _without_autocast(x.device):  # logits in 16 bits would choose other experts
        if layer.norm_weight is not None:
            exact = torch.nn.functional.rms_norm(exact, (hidden,), eps=layer.norm_eps)
            x = (exact * layer.norm_weight).to(x.dtype)
        logits = project(exact, layer.router_weight, layer.router_bias) if gate is None else gate(exact)
        shared_scale = None
        if shared_gate is not None:
            shared_scale = shared_gate(exact)[:, 0].sigmoid()
        elif layer.shared_gate is not None:
            shared_scale = (exact @ layer.shared_gate.float()).sigmoid()
    arguments = {"x": x, "logits": logits, "router": layer.router, "experts": layer.experts}
    if layer.choice_bias is not None:
        arguments["choice_bias"] = layer.choice_bias
    if layer.expert_scale is not None:
        arguments["expert_scale"] = layer.expert_scale
    if layer.expert_table is not None:
        if token_ids is None:
            raise bad_value("token_ids", "a tensor [T], as this layer chooses its experts by token id", None)
        check_tensor("token_ids", token_ids, (len(x),), IDS, x.device)
        arguments["expert_ids"] = layer.expert_table.index_select(0, token_ids)
    if shared_scale is not None:
        arguments["shared_scale"] = shared_scale
    return arguments


def project(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.nn.functional.linear(x, weight.float(), None if bias is None else bias.float())


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
