"""The path for a few tokens, where tiles would leave most multiprocessors idle: no sort, no combine, no rounding to FP8."""

from dataclasses import dataclass

import torch

from ....activations import Activation
from ....routing import top_k_of
from ....weights import Rows, gate_and_up
from ... import Layer
from ...triton.launch import launch
from ...triton.routing import power_of_two
from ..inputs import readable
from ..operands import matrix_of, row_bytes
from .kernels import hopper_streamed_down, hopper_streamed_up
from .roster import draw_up

TUNE = {"up": (4, 4, 128), "down": (8, 16, 128), "tokens": 1, "ahead": 26 * 2**20}


@dataclass(frozen=True)
class _Shape:
    """What the kernels are compiled for."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int
    activation: Activation
    gated: bool
    weigh_bias: bool


def suits(layer: Layer) -> bool:
    """The tiled path alone has the rounding points that the other options promise."""
    experts, (tokens, hidden) = layer.experts, layer.x.shape
    return (
        tokens <= TUNE["tokens"]
        and power_of_two(tokens) * power_of_two(top_k_of(layer.routing)) <= 64
        and layer.precision == "fast"
        and not layer.batch_invariant
        and experts.rounding is None
        and experts.weight_on != "input"
        and hidden % 64 == 0
        and experts.intermediate_size % 64 == 0
    )


def scratch_bytes(layer: Layer) -> int:
    routes = len(layer.x) * top_k_of(layer.routing)
    return routes * 2 * layer.experts.intermediate_size + 2 * layer.x.numel() + 8 * 512


def forward(layer: Layer) -> None:
    experts, out = layer.experts, layer.out
    x, x_scale = readable(layer.x, layer.x_scale, experts.down)
    assert layer.gpu is not None
    roster = draw_up(layer.routing, experts, layer.gpu)
    local, hidden, intermediate = experts.down.shape
    tokens, top_k = roster.bins.shape
    dtype = x.dtype if experts.down.format == "dense" else torch.bfloat16
    between = x.new_empty((tokens * top_k, intermediate), dtype=dtype)
    factors = x.new_empty(tokens * top_k, dtype=torch.float32)
    gate, up = gate_and_up(experts)
    shape = _Shape(local, hidden, intermediate, top_k, experts.activation, gate is not None, experts.weight_on == "output")
    warps, items, registers = TUNE["up"]
    launch(
        hopper_streamed_up,
        min(local, tokens * top_k) * intermediate // 16,
        *(x, x.stride(0), x_scale, *((0, 0) if x_scale is None else x_scale.stride())),
        *(matrix_of(gate or up), matrix_of(up), roster, between, factors, tokens, shape, items),
        num_warps=warps,
        maxnreg=registers,
        launch_pdl=True,
    )
    warps, items, registers = TUNE["down"]
    size = min(4096, row_bytes(experts.down))
    launch(
        hopper_streamed_down,
        hidden // 16,
        *(between, factors, matrix_of(Rows(experts.down)), roster, layer.addend, layer.status, out, out.stride()),
        *(tokens, shape, items, TUNE["ahead"] // (hidden * size), size),
        num_warps=warps,
        maxnreg=registers,
        launch_pdl=True,
    )
