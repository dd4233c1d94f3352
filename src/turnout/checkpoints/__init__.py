"""One MoE layer out of a safetensors checkpoint."""

import os

import torch

from ..convert.sharding import Share
from ..dispatch.calls import RouteCall
from ..dispatch.checks import check_route
from ..errors import check_int, check_type
from ..formats import dense
from ..routing import Gating
from ..weights import Experts
from .architectures import Architecture, read_architecture
from .block import ROUTER, Block
from .files import Checkpoint
from .layer import IDS, LoadedLayer
from .projections import as_experts, read_routed, read_shared
from .shares import read_share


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
    try:
        check_route(RouteCall(Gating(router_weight.new_empty(0, count), architecture.router), None))
    except ValueError as error:
        raise ValueError(f"{checkpoint.config_path}: does not fit the {count} experts stored ({error})") from error
    experts = _read_experts(block, architecture, count, share)
    if (experts.total_experts, experts.hidden_size) != (count, hidden):
        expected = [experts.total_experts, experts.hidden_size]
        raise block.error(block.require(*ROUTER), f"expected shape {expected}, got {[count, hidden]}")

    parts = {}
    if architecture.router_bias:
        parts["router_bias"] = block.load_checked(["router.bias"], (count,), dense.DTYPES)
    if block.find("gate.tid2eid"):
        parts["expert_table"] = block.load_checked(["gate.tid2eid"], ("vocabulary", architecture.router.top_k), IDS)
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
