"""Activations on fp32 values. They are purely elementwise, so they inline into Gluon kernels too.

ACTIVATION is an `Activation`. Each has a small relative error everywhere: `tanh.approx` is faster, but its error is
absolute, which spoils a row whose gates all lie far below zero.
"""

import triton
import triton.language as tl

# (1 + tanh(z)) / 2 is sigmoid(2z), so GELU's tanh form has the slope 2 sqrt(2 / pi).
_GELU_SLOPE, _GELU_CUBE = tl.constexpr(1.5957691216057308), tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, table: tl.tensor | None, expert: tl.tensor
) -> tl.tensor:
    """`table` is `Experts.activation_table`."""
    if table is not None:
        limit, alpha, beta = (
            tl.load(table + 3 * expert),
            tl.load(table + 3 * expert + 1),
            tl.load(table + 3 * expert + 2),
        )
        if ACTIVATION.clamp == "before":
            gate = _at_most(gate, limit)
        gate = _times_sigmoid(gate, gate * alpha)
        if ACTIVATION.clamp == "after":
            gate = _at_most(gate, limit)
        up = _at_least(_at_most(up, limit), -limit) + beta
    else:
        if ACTIVATION.limit is not None:
            up = _at_least(_at_most(up, ACTIVATION.limit), -ACTIVATION.limit)
            if ACTIVATION.clamp == "before":
                gate = _at_most(gate, ACTIVATION.limit)
        gate = activate_ungated(gate, ACTIVATION)
        if ACTIVATION.limit is not None and ACTIVATION.clamp == "after":
            gate = _at_most(gate, ACTIVATION.limit)
        if ACTIVATION.name == "gpt_oss":
            up += 1.0
    return gate * up


@triton.jit
def activate_ungated(up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return _value_and_slope(up, ACTIVATION)[0]


@triton.jit
def value_and_slopes(
    gate: tl.tensor | None, up: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The result, and its derivatives by the gate, if there is one, and by `up`. What is not used is dropped."""
    if gate is None:
        value, by_up = _value_and_slope(up, ACTIVATION)
        by_gate = by_up
    else:
        value = activate(gate, up, ACTIVATION, None, 0)
        by_gate, by_up = _slopes(gate, up, ACTIVATION)
    return value, by_gate, by_up


@triton.jit
def _value_and_slope(up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if ACTIVATION.name == "silu":
        value, slope = _gated_by(up, up, up)
    elif ACTIVATION.name == "gpt_oss":
        value, slope = _gated_by(up, up * ACTIVATION.alpha, up * ACTIVATION.alpha)
    elif ACTIVATION.name == "gelu_tanh":
        cubic = _GELU_CUBE * up * up
        value, slope = _gated_by(up, up * (_GELU_SLOPE + cubic), up * (_GELU_SLOPE + 3 * cubic))
    elif ACTIVATION.name == "gelu":
        below = _normal_cdf(up)
        value, slope = up * below, below + up * 0.3989422804014327 * tl.exp(-0.5 * up * up)
    elif ACTIVATION.name == "relu":
        value, slope = _at_least(up, 0.0), (up > 0).to(tl.float32)
    else:
        tl.static_assert(ACTIVATION.name == "relu2", "the kernels lack this activation")
        positive = _at_least(up, 0.0)
        value, slope = positive * positive, 2.0 * positive
    return value, slope


@triton.jit
def _slopes(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives of `activate` by the gate and by `up`. A clamp lets the gradient pass at the limit itself."""
    LIMIT: tl.constexpr = ACTIVATION.limit
    value, slope = _value_and_slope(gate, ACTIVATION)
    if LIMIT is not None:
        if ACTIVATION.clamp == "before":
            capped, value = gate > LIMIT, activate_ungated(_at_most(gate, LIMIT), ACTIVATION)
        else:
            capped, value = value > LIMIT, _at_most(value, LIMIT)
        slope, value = tl.where(capped, 0.0, slope), tl.where(tl.abs(up) > LIMIT, 0.0, value)
        up = _at_least(_at_most(up, LIMIT), -LIMIT)
    if ACTIVATION.name == "gpt_oss":
        up += 1.0
    return slope * up, value


@triton.jit
def _gated_by(up: tl.tensor, argument: tl.tensor, stretch: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """u sigmoid(z) and its slope, where `stretch` is u dz/du."""
    sigmoid = _times_sigmoid(1.0, argument)
    return _times_sigmoid(up, argument), sigmoid * (1.0 + (1.0 - sigmoid) * stretch)


@triton.jit
def _times_sigmoid(value: tl.tensor, argument: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(argument * -1.4426950408889634))  # one instruction each; a division takes several
    return value * root * root


@triton.jit
def _normal_cdf(value: tl.tensor) -> tl.tensor:
    """By the Chebyshev fit of erfc in Numerical Recipes, whose relative error is 1.2e-7. 1 + erf would cancel."""
    z = tl.abs(value) * 0.7071067811865476
    t = 1.0 / (1.0 + 0.5 * z)
    fit = 0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277)))
    fit = -1.26551223 + t * (1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * fit))))
    tail = 0.5 * t * tl.exp(fit - z * z)
    return tl.where(value < 0, tail, 1.0 - tail)


@triton.jit
def _at_most(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(value, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _at_least(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.maximum(value, limit, propagate_nan=tl.PropagateNan.ALL)
