"""One MoE layer out of a safetensors checkpoint."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import bad_value, check_int, check_tensor, check_type
from ..formats import dense
from ..functional import moe
from ..routing import Router
from ..sharding import Share
from ..weights import Experts
from .architectures import Architecture, read_architecture
from .block import ROUTER, Block
from .files import Checkpoint
from .projections import as_experts, read_routed, read_shared
from .shares import read_share

_IDS = (torch.int32, torch.int64)


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedLayer:
    """A model's MoE block. Call it to run all of it, or hand its parts to `moe`.

    Attributes:
        router_weight, router_bias: [E, H] and [E]; the logits are `linear(x, router_weight, router_bias)`.
        choice_bias: [E], added to the scores for the choice only.
        expert_table: [vocabulary, K], in layers that choose by token id: `expert_ids=expert_table[token_ids]`.
        shared_gate: [H], where the shared expert is gated: `shared_scale=sigmoid(x @ shared_gate)`.
    """

    experts: Experts
    router: Router
    router_weight: torch.Tensor
    router_bias: torch.Tensor | None = None
    choice_bias: torch.Tensor | None = None
    expert_table: torch.Tensor | None = None
    shared_gate: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor, *, token_ids: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
        """The block's output for x [T, H], with logits in fp32. `options` go to `moe`."""
        return moe(**moe_arguments(self, x, token_ids), **options)


def moe_arguments(layer: LoadedLayer, x: torch.Tensor, token_ids: torch.Tensor | None) -> dict[str, Any]:
    check_tensor("x", x, ("T", layer.experts.hidden_size), dense.DTYPES, layer.router_weight.device)
    exact = x.float()
    bias = None if layer.router_bias is None else layer.router_bias.float()
    logits = torch.nn.functional.linear(exact, layer.router_weight.float(), bias)
    arguments = {"x": x, "logits": logits, "router": layer.router, "experts": layer.experts}
    if layer.choice_bias is not None:
        arguments["choice_bias"] = layer.choice_bias
    if layer.expert_table is not None:
        if token_ids is None:
            raise bad_value("token_ids", "a tensor [T], as this layer chooses its experts by token id", None)
        check_tensor("token_ids", token_ids, (len(x),), _IDS, x.device)
        arguments["expert_ids"] = layer.expert_table.index_select(0, token_ids)
    if layer.shared_gate is not None:
        arguments["shared_scale"] = (exact @ layer.shared_gate.float()).sigmoid()
    return arguments


def load_experts(
    source: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str = "cpu",
    revision: str | None = None,
    share: Share | None = None,
) -> LoadedLayer:
    """Reads one layer's MoE block, and nothing else. Weights keep the format that they are stored in.

    Args:
        source: a folder, or the id of a model on the Hugging Face Hub. Only the layer's shards are downloaded.
        layer: its index among all the decoder's layers.
        revision: a branch, tag or commit on the hub.
        share: read only this `parallel.Share` of the routed experts.

    Raises:
        FileNotFoundError: a file is missing.
        ValueError: a file is damaged, or holds an architecture or a format that is not supported.
    """
    check_int("layer", layer, 0)
    if share is not None:
        check_type("share", share, Share)
    device = torch.device(device)
    checkpoint = Checkpoint(source, revision)
    architecture = read_architecture(checkpoint.config_path)
    block = Block(checkpoint, layer, device)
    router_weight = block.load_checked(ROUTER, ("E", "H"), dense.DTYPES)
    count, hidden = router_weight.shape
    experts = _read_experts(block, architecture, count, share)
    if (experts.total_experts, experts.hidden_size) != (count, hidden):
        expected = [experts.total_experts, experts.hidden_size]
        raise block.error(block.require(*ROUTER), f"expected shape {expected}, got {[count, hidden]}")

    parts = {}
    if architecture.router_bias:
        parts["router_bias"] = block.load_checked(["router.bias"], (count,), dense.DTYPES)
    if block.find("gate.tid2eid"):
        parts["expert_table"] = block.load_checked(["gate.tid2eid"], ("vocabulary", architecture.router.top_k), _IDS)
    elif architecture.choice_bias:
        parts["choice_bias"] = block.load_checked(["gate.e_score_correction_bias", "gate.bias"], (count,), dense.DTYPES)
    if architecture.shared_gate:
        parts["shared_gate"] = block.load_checked(["shared_expert_gate.weight"], (1, hidden), dense.DTYPES)[0]
    block.check_all_read()
    return LoadedLayer(experts=experts, router=architecture.router, router_weight=router_weight, **parts)


def _read_experts(block: Block, architecture: Architecture, count: int, share: Share | None) -> Experts:
    shared = read_shared(block, architecture) if architecture.shared else None
    if share is not None:
        return read_share(block, architecture, count, share, shared)
    return as_experts(block, architecture, read_routed(block, architecture, count), shared)
