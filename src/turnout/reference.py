"""The oracle: the layer as mathematics, in fp64 on the dequantised weights. It uses no backend.

Each function takes the arguments of its namesake in `turnout` that bear on the exact result, and does not check them.
"""

import torch
import torch.nn.functional as F

from .activations import Activation
from .routing import Router, Routing
from .weights import Experts, Weight

__all__ = ["apply_experts", "grouped_mm", "moe", "route"]


def moe(
    x: torch.Tensor,
    logits: torch.Tensor,
    router: Router,
    experts: Experts,
    *,
    choice_bias: torch.Tensor | None = None,
    expert_ids: torch.Tensor | None = None,
    expert_scale: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    shared_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    routing = route(logits, router, choice_bias=choice_bias, expert_ids=expert_ids, expert_scale=expert_scale)
    return apply_experts(x, routing, experts, x_scale=x_scale, shared_scale=shared_scale)


def route(
    logits: torch.Tensor,
    router: Router,
    *,
    choice_bias: torch.Tensor | None = None,
    expert_ids: torch.Tensor | None = None,
    expert_scale: torch.Tensor | None = None,
) -> Routing:
    logits = logits.double()
    if router.score == "softmax":
        scores = logits.softmax(1)
    elif router.score == "sigmoid":
        scores = logits.sigmoid()
    else:
        assert router.score == "sqrt_softplus", "the oracle lacks this score"
        scores = F.softplus(logits, threshold=40).sqrt()

    if expert_ids is not None:
        ids = expert_ids.long()
    elif choice_bias is None and router.num_groups == 1:
        ids = _best_first(logits)[:, : router.top_k]
    else:
        ids = _choose(scores if choice_bias is None else scores + choice_bias.double(), router)

    exists = (ids >= 0) & (ids < logits.shape[1])
    picks = ids.where(exists, 0)
    weights = scores.gather(1, picks).where(exists, 0)
    if router.renormalize and router.score == "softmax":
        weights = logits.gather(1, picks).where(exists, -torch.inf).softmax(1).where(exists, 0)
    elif router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if expert_scale is not None:
        weights = weights * expert_scale.double()[picks]
    return Routing(ids.where(exists, -1), (weights * router.scale).where(exists, 0))


def apply_experts(
    x: torch.Tensor,
    routing: Routing,
    experts: Experts,
    *,
    x_scale: torch.Tensor | None = None,
    shared_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    x = _values(x, x_scale)
    ids, weights = routing.expert_ids.long(), routing.weights.double()
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        local = _local_index(experts, expert)
        if local is not None:
            tokens, slots = torch.where(ids == expert)
            out.index_add_(0, tokens, _expert(x[tokens], weights[tokens, slots, None], experts, local))
    if experts.shared is not None and (experts.placement is None or experts.placement.adds_shared):
        out += _expert(x, 1.0 if shared_scale is None else shared_scale.double()[:, None], experts.shared, 0)
    return out


def grouped_mm(
    x: torch.Tensor,
    weight: Weight | torch.Tensor,
    routes: torch.Tensor | None = None,
    *,
    ends: torch.Tensor | None = None,
    route_weights: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """`routes` are expert ids [T, K]; the oracle takes no `Plan`."""
    weight = weight if isinstance(weight, Weight) else Weight(weight)
    x = _values(x, x_scale)
    if routes is None:
        assert ends is not None
        ids = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1)
    else:
        ids = routes.long().flatten()
        x = x if len(x) == len(ids) else x.repeat_interleave(routes.shape[1], 0)
    factors = x.new_ones(len(ids)) if route_weights is None else route_weights.double().flatten()
    out = x.new_zeros(len(ids), weight.shape[1])
    for expert in ids.unique().tolist():
        if 0 <= expert < weight.shape[0]:
            rows = ids == expert
            out[rows] = _linear(x[rows], weight, expert) * factors[rows, None]
    return out


def _best_first(values: torch.Tensor) -> torch.Tensor:
    """Indices along the last axis. Ties go to the lower index, and NaN comes after every number, -inf included."""
    keys = values.nan_to_num(nan=-torch.inf) + 0.0  # -inf becomes the lowest finite number, and -0 becomes 0
    return keys.argsort(dim=-1, descending=True, stable=True)


def _choose(scores: torch.Tensor, router: Router) -> torch.Tensor:
    groups = scores.unflatten(1, (router.num_groups, -1))
    leaders = groups.gather(2, _best_first(groups)[..., : 2 if router.group_score == "top2" else 1])
    kept = _best_first(leaders.sum(2))[:, : router.top_groups].sort(1).values
    size = groups.shape[2]
    candidates = (kept[..., None] * size + torch.arange(size, device=scores.device)).flatten(1)
    return candidates.gather(1, _best_first(scores.gather(1, candidates))[:, : router.top_k])


def _local_index(experts: Experts, expert: int) -> int | None:
    if not 0 <= expert < experts.total_experts:
        return None
    if (placement := experts.placement) is not None:
        expert = expert - placement.offset if placement.map is None else int(placement.map[expert])
    return expert if 0 <= expert < experts.num_experts else None


def _expert(x: torch.Tensor, weight: torch.Tensor | float, experts: Experts, index: int) -> torch.Tensor:
    if experts.weight_on == "input":
        x = x * weight
    own = None if experts.activation_table is None else experts.activation_table[index].tolist()
    hidden = _activate(*_gate_and_up(x, experts, index), experts.activation, own)
    if experts.weight_on == "intermediate":
        hidden = hidden * weight
    out = _linear(hidden, experts.down, index)
    return out * weight if experts.weight_on == "output" else out


def _gate_and_up(x: torch.Tensor, experts: Experts, index: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Without a gate, the one projection takes the gate's place."""
    if isinstance(experts.gate_up, tuple):
        return _linear(x, experts.gate_up[0], index), _linear(x, experts.gate_up[1], index)
    both = _linear(x, experts.gate_up, index)
    if experts.layout == "up":
        return both, None
    if experts.layout == "interleaved":
        return both[:, 0::2], both[:, 1::2]
    first, second = both.chunk(2, 1)
    return (first, second) if experts.layout == "gate_up" else (second, first)


def _activate(
    gate: torch.Tensor, up: torch.Tensor | None, activation: Activation, own: list[float] | None
) -> torch.Tensor:
    limit, alpha, beta = own or (activation.limit or torch.inf, activation.alpha or 1.0, activation.name == "gpt_oss")
    if activation.clamp == "before":
        gate = gate.clamp(max=limit)
    if activation.name == "gelu":  # PyTorch's own two forms cancel to zero far below it
        gate = gate * torch.erfc(-gate / 2**0.5) / 2
    elif activation.name == "gelu_tanh":
        gate = gate * torch.sigmoid((8 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))
    elif activation.name == "relu":
        gate = gate.relu()
    elif activation.name == "relu2":
        gate = gate.relu().square()
    else:
        assert activation.name in ("silu", "gpt_oss"), "the oracle lacks this activation"
        gate = gate * torch.sigmoid(alpha * gate)
    if activation.clamp == "after":
        gate = gate.clamp(max=limit)
    if up is None:
        return gate
    return gate * (up.clamp(-limit, limit) + beta)


def _linear(x: torch.Tensor, weight: Weight, index: int) -> torch.Tensor:
    matrix = weight.decode(index, torch.float64)
    if (lora := weight.lora) is not None:
        matrix = matrix + lora.scale * lora.b[index].double() @ lora.a[index].double()
    return F.linear(x, matrix, None if weight.bias is None else weight.bias[index].double())


def _values(x: torch.Tensor, x_scale: torch.Tensor | None) -> torch.Tensor:
    return x.double() if x_scale is None else x.double() * x_scale.repeat_interleave(128, 1)[:, : x.shape[1]]
