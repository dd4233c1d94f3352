"""A whole MoE block as a record: the router's projection beside the experts."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..dispatch.calls import LogitsCall
from ..errors import bad_value, check_tensor
from ..formats import dense
from ..functional import moe_block, route, run_logits
from ..routing import Router, RouterWeights
from ..weights import Experts

IDS = (torch.int32, torch.int64)
Projection = Callable[[torch.Tensor], torch.Tensor]
_SIGMOID = Router(1, score="sigmoid", renormalize=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedLayer:
    """A model's MoE block. Call it to run all of it, or hand its parts to `moe_block`.

    Attributes:
        router_weight, router_bias: [E, H] and [E]; the logits are `router_logits(x, router_weight, router_bias)`.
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
        """The block's output for x [T, H]. `options` go to `moe_block`."""
        return moe_block(**block_arguments(self, x, token_ids), **options)


def block_arguments(layer: LoadedLayer, x: torch.Tensor, token_ids: torch.Tensor | None) -> dict[str, Any]:
    """Those of `moe_block` that the layer has."""
    hidden = layer.experts.hidden_size
    check_tensor("x", x, ("T", hidden), dense.DTYPES)
    arguments = {"x": x, "router_weight": layer.router_weight, "router": layer.router, "experts": layer.experts}
    if layer.norm_weight is not None:
        with _without_autocast(x.device):  # rows in 16 bits would choose other experts
            normed = torch.nn.functional.rms_norm(x.float(), (hidden,), eps=layer.norm_eps)
            arguments |= {"x": (normed * layer.norm_weight).to(x.dtype), "router_input": normed}
    for name in ("router_bias", "shared_gate", "choice_bias", "expert_scale"):
        if (tensor := getattr(layer, name)) is not None:
            arguments[name] = tensor
    if layer.expert_table is not None:
        if token_ids is None:
            raise bad_value("token_ids", "a tensor [T], as this layer chooses its experts by token id", None)
        check_tensor("token_ids", token_ids, (len(x),), IDS, x.device)
        arguments["expert_ids"] = layer.expert_table.index_select(0, token_ids)
    return arguments


def moe_arguments(
    layer: LoadedLayer,
    x: torch.Tensor,
    token_ids: torch.Tensor | None,
    gate: Projection | None = None,
    shared_gate: Projection | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> dict[str, Any]:
    """The block by its parts. The gates, if given, compute the logits in fp32 in the place of the layer's tensors."""
    arguments = block_arguments(layer, x, token_ids)
    weight, bias, vector = (arguments.pop(name, None) for name in ("router_weight", "router_bias", "shared_gate"))
    check_tensor("router_weight", weight, (layer.experts.total_experts, x.shape[1]), dense.DTYPES)
    step = LogitsCall(arguments.pop("router_input", x), RouterWeights(weight, bias), batch_invariant, backend)
    with _without_autocast(x.device):
        arguments["logits"] = run_logits(step) if gate is None else gate(step.x)
        if shared_gate is not None:
            scores = route(shared_gate(step.x), _SIGMOID, batch_invariant=batch_invariant, backend=backend)
            arguments["shared_scale"] = scores.weights[:, 0]
        elif vector is not None:
            arguments["shared_scale"] = run_logits(step._replace(projection=RouterWeights(None, None, vector)))
    return arguments


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
