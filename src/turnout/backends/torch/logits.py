"""The router's product, and the shared expert's gate."""

import torch

from ...device import Gpu
from ...routing import RouterWeights


def project(
    x: torch.Tensor, weights: RouterWeights, batch_invariant: bool, gpu: Gpu | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The logits [T, E], and the shared expert's scale [T]: each in fp32, if its weight is given."""
    weight, bias, gate = (None if each is None else each.float() for each in weights)
    # A BLAS sums in an order that depends on the number of rows, and on their strides and alignment.
    batches = [row[None].clone(memory_format=torch.contiguous_format) for row in x] if batch_invariant else [x]
    batches = [rows.float() for rows in batches]
    with torch.autocast(x.device.type, enabled=False):  # logits in 16 bits would choose other experts
        return (
            None if weight is None else torch.cat([torch.nn.functional.linear(rows, weight, bias) for rows in batches]),
            None if gate is None else torch.cat([(rows @ gate).sigmoid() for rows in batches]),
        )


def logits(x: torch.Tensor, weights: RouterWeights, batch_invariant: bool, gpu: Gpu | None) -> torch.Tensor:
    """The one result of `project`."""
    return next(each for each in project(x, weights, batch_invariant, gpu) if each is not None)


def projection_bytes(tokens: int, experts: int, hidden: int) -> int:
    return 4 * (2 * tokens * (hidden + experts + 2) + (experts + 2) * (hidden + 1))
