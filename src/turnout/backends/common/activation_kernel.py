"""The activation as a pass of its own over kept pre-activations, and its gradients."""

import triton
import triton.language as tl

from ...schedule import Plan
from .. import Activating, ActivationGradients
from .activations import value_and_slopes
from .launch import launch

_ROWS, _COLUMNS = 4, 256  # a warp for each row, and 16 bytes for each lane


@triton.jit(do_not_specialize=["sorted_rows", "weights", "rows"])
def activate_routes(
    work: tl.tuple,
    gradients: tl.tuple,
    sorted_rows: tl.tensor,
    weights: tl.tensor | None,
    rows: tl.tensor,
    strides: tl.tuple,
    size: tl.tensor,
    BACKWARD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`work` is (gate, up, out). `strides` are those of the gate and `up`, and then those of their gradients.

    `gradients` is read only with BACKWARD: Triton cannot compare a tuple that holds a None with None.
    """
    gates, ups, out = work
    route = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = tl.load(sorted_rows + route, route < rows, -1) >= 0
    weight = 1.0 if weights is None else tl.load(weights + route, live, 0.0).to(tl.float32)
    products = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside, at = live & (column < size), route * strides[0] + column * strides[1]
        up = tl.load(ups + at, inside, 0.0).to(DTYPE).to(tl.float32)
        if BACKWARD:
            upstream = tl.load(gradients.out + route * size + column, inside, 0.0).to(tl.float32)
        gate = None if gates is None else tl.load(gates + at, inside, 0.0).to(DTYPE).to(tl.float32)
        value, by_gate, by_up = value_and_slopes(gate, up, ACTIVATION)
        tl.store(out + route * size + column, value * weight, inside)

        if BACKWARD:
            products += upstream * value
            at = route * strides[2] + column * strides[3]
            if gates is not None:
                tl.store(gradients.gate + at, upstream * weight * by_gate, inside)
            tl.store(gradients.up + at, upstream * weight * by_up, inside)
    if BACKWARD:
        tl.store(gradients.weights + route, tl.sum(products, 1, keep_dims=True), route < rows)


def activate(work: Activating, gradients: ActivationGradients | None, plan: Plan) -> None:
    gate, up, activation, weights, out, round_to_bf16 = work
    (rows, size), dtype = out.shape, tl.bfloat16 if round_to_bf16 else tl.float32
    strides = up.stride() if gradients is None else (*up.stride(), *gradients.up.stride())
    arguments = (gate, up, out), gradients, plan.rows, weights, rows, strides, size, gradients is not None
    launch(activate_routes, -(-rows // _ROWS), *arguments, activation, dtype, _ROWS, _COLUMNS, num_warps=_ROWS)
