"""A router's scores. Softmax is the one that looks at a whole row, and the caller divides by its sum."""

import triton
import triton.language as tl


@triton.jit
def score_and_growth(logits: tl.tensor, peak: tl.tensor, SCORE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The growth is the derivative of log(score) by the logit. Only softmax needs the row's `peak`."""
    if SCORE == "softmax":
        score, growth = tl.exp(logits - peak), 1.0
    elif SCORE == "sigmoid":
        score, growth = tl.sigmoid(logits), tl.sigmoid(-logits)
    else:
        tl.static_assert(SCORE == "sqrt_softplus", "the kernels lack this score")
        smooth = _softplus(logits)
        score, growth = tl.sqrt(smooth), 0.5 * tl.where(logits > -20, tl.sigmoid(logits) / smooth, 1.0)
    return score, growth


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + u) is summed as 2 atanh(u / (2 + u)), which keeps its precision where 1 + u would round to 1."""
    u = tl.exp(-tl.abs(x))
    s = u / (2 + u)
    series = tl.zeros_like(s)
    for power in tl.static_range(13, 0, -2):
        series = series * (s * s) + 2 / power
    return tl.where(x > 0, x, 0.0) + s * series
