"""A router's scores, as functions of fp32 logits [T, E]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

Function = Callable[[torch.Tensor], torch.Tensor]


class Score(NamedTuple):
    value: Function
    log: Function  # up to a constant for each token
    growth: Function  # the derivative of `log`


SCORES = {
    "softmax": Score(lambda logits: logits.softmax(1), lambda logits: logits, torch.ones_like),
    "sigmoid": Score(torch.sigmoid, F.logsigmoid, lambda logits: torch.sigmoid(-logits)),
    "sqrt_softplus": Score(
        lambda logits: F.softplus(logits).sqrt(),
        lambda logits: F.softplus(logits.clamp(min=-80)).log() / 2,
        lambda logits: (logits.sigmoid() / F.softplus(logits)).where(logits > -20, 1) / 2,
    ),
}
