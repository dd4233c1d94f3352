"""Putting a block's router, experts and gates together."""

from dataclasses import replace
from typing import Any

import torch

from ..convert.sharding import Share
from ..dispatch.calls import RouteCall
from ..dispatch.checks import check_route
from ..formats import dense
from ..routing import Gating
from .architectures import Architecture
from .block import BESIDE_THE_ROUTER, ROUTERS, MoeBlock
from .experts import read_routed, read_shared
from .files import Checkpoint
from .layer import IDS, LoadedLayer

_CHOICE_BIAS = ("gate.e_score_correction_bias", "gate.bias", "e_score_correction_bias")


def read_layer(checkpoint: Checkpoint, layer: int, device: torch.device, share: Share | None) -> LoadedLayer:
    architecture, block = checkpoint.config.architecture, MoeBlock(checkpoint, layer, device)
    router = block.require_linear(*ROUTERS)
    router_weight = _load_matrix(block, router)
    count, hidden = router_weight.shape
    try:
        check_route(RouteCall(Gating(router_weight.new_empty(0, count), architecture.router), None))
    except ValueError as error:
        raise ValueError(f"{checkpoint.config_path}: does not fit the {count} experts stored ({error})") from error

    experts, shared = read_routed(block, architecture, count, hidden, share), read_shared(block, architecture)
    if (experts.total_experts, experts.hidden_size) != (count, hidden):
        raise block.error(
            router, f"expected shape {[experts.total_experts, experts.hidden_size]}, got {[count, hidden]}"
        )
    try:
        experts = replace(experts, shared=shared)
    except ValueError as error:
        raise block.error("experts", error) from error

    parts: dict[str, Any] = {"router_weight": router_weight} | _read_routing(block, architecture, router_weight)
    if architecture.shared_gate and shared is None:
        block.skip(["shared_expert_gate"])
    elif architecture.shared_gate:
        gate = _load_matrix(block, block.require_linear("shared_expert_gate"))
        if gate.shape != (1, hidden):
            raise block.error("shared_expert_gate", f"expected shape {[1, hidden]}, got {list(gate.shape)}")
        parts["shared_gate"] = gate[0]
    block.check_all_read()
    return LoadedLayer(experts=experts, router=architecture.router, **parts)


def _read_routing(block: MoeBlock, architecture: Architecture, router_weight: torch.Tensor) -> dict[str, Any]:
    count, hidden = router_weight.shape
    parts: dict[str, Any] = {}
    if architecture.biases:
        parts["router_bias"] = block.load(["router.bias"], (count,), dense.DTYPES)
    if block.find("gate.tid2eid"):
        parts["expert_table"] = block.load(["gate.tid2eid"], ("vocabulary", architecture.router.top_k), IDS)
    elif architecture.choice_bias:
        parts["choice_bias"] = block.load(_CHOICE_BIAS, (count,), dense.DTYPES).float()
    if architecture.norm_eps is not None:
        scale = block.load(["router.scale"], (hidden,), dense.DTYPES).float() * hidden**-0.5
        parts["router_weight"] = router_weight.float() * scale
        parts["expert_scale"] = block.load(["router.per_expert_scale"], (count,), dense.DTYPES)
        parts["norm_weight"] = block.load(["pre_feedforward_layernorm_2.weight"], (hidden,), dense.DTYPES)
        parts["norm_eps"] = architecture.norm_eps
    return parts


def _load_matrix(block: MoeBlock, module: str) -> torch.Tensor:
    """A small linear layer's weight. Logits are computed in fp32, so a quantised one is expanded to that."""
    weight = block.linear(module, apart=BESIDE_THE_ROUTER).weight
    if weight.shape[0] != 1:
        raise block.error(module, f"expected a matrix, got shape {list(weight.shape)}")
    values = weight.decode(0, torch.float32) if weight.is_quantized else weight.data[0]
    return values.to(block.device, copy=True)
