"""How tokens choose their experts, and the choice that results."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch

from .errors import bad_value, check_choice, check_int, check_type, plain

SCORES = ("softmax", "sigmoid", "sqrt_softplus")
MAX_EXPERTS = 1024


@dataclass(frozen=True)
class Router:
    """Picks the `top_k` experts with the highest score, best first. Ties go to the lower id.

    Without a choice bias or groups the logits themselves are ranked, so scores that round to the same value
    do not tie. A NaN ranks below every number.

    Args:
        top_k: experts per token.
        score: "softmax" over all experts, "sigmoid" or "sqrt_softplus". Top-k followed by a softmax is
            "softmax" renormalised; top-k followed by a sigmoid is "sigmoid" not renormalised.
        renormalize: divide the chosen scores by their sum (plus 1e-20, except for "softmax").
        scale: multiplies the weights, after renormalising.
        num_groups, top_groups: cut the experts into equal groups, and choose among the best groups only.
        group_score: rank a group by the sum of its best two ("top2") or by its best ("max").
    """

    top_k: int
    _: KW_ONLY
    score: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"

    def __post_init__(self) -> None:
        check_int("top_k", self.top_k, 1, MAX_EXPERTS)
        check_choice("score", self.score, SCORES)
        check_type("renormalize", self.renormalize, bool)
        if not isinstance(self.scale, int | float) or not math.isfinite(self.scale):
            raise bad_value("scale", "a finite number", repr(self.scale))
        check_int("num_groups", self.num_groups, 1, MAX_EXPERTS)
        check_int("top_groups", self.top_groups, 1, self.num_groups)
        check_choice("group_score", self.group_score, ("top2", "max"))
        for name in ("top_k", "score", "scale", "num_groups", "top_groups", "group_score"):
            object.__setattr__(self, name, plain(getattr(self, name)))


@dataclass(frozen=True)
class Routing:
    """Each token's experts and their weights, both [T, K]. `route` gives int32 and fp32."""

    expert_ids: torch.Tensor
    weights: torch.Tensor


class RouterWeights(NamedTuple):
    """What a block multiplies its rows by before any expert does."""

    weight: torch.Tensor | None  # [E, H]
    bias: torch.Tensor | None = None  # [E]
    shared_gate: torch.Tensor | None = None  # [H]: the sigmoid of that product is the shared expert's scale


class Gating(NamedTuple):
    """A routing that is still to be computed: the checked arguments of `route`.

    With a `projection` the logits are still to be computed too, and `logits` holds the rows [T, H] that give them.
    A backend never sees that. It may see the shares [T, S, E] that its own `project` made.
    """

    logits: torch.Tensor  # [T, E]
    router: Router
    choice_bias: torch.Tensor | None = None  # [E], added to the scores for the choice only
    expert_ids: torch.Tensor | None = None  # [T, K], the choice if it is given; an id out of range weighs 0
    expert_scale: torch.Tensor | None = None  # [E], multiplies the final weights
    projection: RouterWeights | None = None


def top_k_of(routing: Routing | Gating) -> int:
    return routing.router.top_k if isinstance(routing, Gating) else routing.expert_ids.shape[1]
