"""Safetensors checkpoints: reading one MoE layer, and writing quantised experts in the layouts that others publish."""

import os

import torch

from ..convert.sharding import Share
from ..errors import check_int, check_type
from .layer import LoadedLayer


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
    from .files import Checkpoint  # `import turnout` does without msgspec and the configs' schemas
    from .loader import read_layer

    return read_layer(Checkpoint(source, revision), layer, torch.device(device), share)
