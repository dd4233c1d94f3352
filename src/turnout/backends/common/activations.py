"""Activations on fp32 values. They are purely elementwise, so they inline into Gluon kernels too.

ACTIVATION is an `Activation`. With EXACT false they use `tanh.approx`, which is good to 11 bits and cannot be
interpreted.
"""

import triton
import triton.language as tl


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is not None:
        up = _at_least(_at_most(up, ACTIVATION.limit), -ACTIVATION.limit)
        if ACTIVATION.clamp == "before":
            gate = _at_most(gate, ACTIVATION.limit)
    gate = activate_ungated(gate, ACTIVATION, EXACT)
    if ACTIVATION.limit is not None and ACTIVATION.clamp == "after":
        gate = _at_most(gate, ACTIVATION.limit)
    if ACTIVATION.name == "gpt_oss":
        up += 1.0
    return gate * up


@triton.jit
def activate_ungated(up: tl.tensor, ACTIVATION: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    if ACTIVATION.name == "silu":
        result = _times_sigmoid(up, up, EXACT)
    elif ACTIVATION.name == "gpt_oss":
        result = _times_sigmoid(up, up * ACTIVATION.alpha, EXACT)
    elif ACTIVATION.name == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z), and 1.5957... is 2 sqrt(2 / pi)
        result = _times_sigmoid(up, up * (1.5957691216057308 + 1.5957691216057308 * 0.044715 * up * up), EXACT)
    else:
        tl.static_assert(ACTIVATION.name == "relu2")
        result = _at_least(up, 0.0)
        result *= result
    return result


@triton.jit
def slopes(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The derivatives of `activate` by the gate and by `up`. A clamp lets the gradient pass at the limit itself."""
    LIMIT: tl.constexpr = ACTIVATION.limit
    slope, value = slope_ungated(gate, ACTIVATION), activate_ungated(gate, ACTIVATION, True)
    if LIMIT is not None:
        if ACTIVATION.clamp == "before":
            capped, value = gate > LIMIT, activate_ungated(_at_most(gate, LIMIT), ACTIVATION, True)
        else:
            capped, value = value > LIMIT, _at_most(value, LIMIT)
        slope, value = tl.where(capped, 0.0, slope), tl.where(tl.abs(up) > LIMIT, 0.0, value)
        up = _at_least(_at_most(up, LIMIT), -LIMIT)
    if ACTIVATION.name == "gpt_oss":
        up += 1.0
    return slope * up, value


@triton.jit
def slope_ungated(up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """For u sigmoid(z) it is sigmoid(z) (1 + (1 - sigmoid(z)) u dz/du), and `stretch` is u dz/du."""
    if ACTIVATION.name == "relu2":
        slope = 2.0 * _at_least(up, 0.0)
    else:
        if ACTIVATION.name == "gelu_tanh":
            argument = up * (1.5957691216057308 + 1.5957691216057308 * 0.044715 * up * up)
            stretch = up * (1.5957691216057308 + 1.5957691216057308 * 3 * 0.044715 * up * up)
        else:
            argument = up * ACTIVATION.alpha if ACTIVATION.name == "gpt_oss" else up
            stretch = argument
        sigmoid = tl.sigmoid(argument)
        slope = sigmoid * (1.0 + (1.0 - sigmoid) * stretch)
    return slope


@triton.jit
def _times_sigmoid(value: tl.tensor, argument: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:
        result = value / (1.0 + tl.exp(-argument))
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [argument * 0.5], tl.float32, True, 1)
        half = value * 0.5
        result = half * tanh + half
    return result


@triton.jit
def _at_most(value: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.minimum(value, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _at_least(value: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.maximum(value, limit, propagate_nan=tl.PropagateNan.ALL)
