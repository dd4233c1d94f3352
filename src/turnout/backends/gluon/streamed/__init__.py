"""The path for a few tokens, where tiles would leave most multiprocessors idle.

It sorts nothing, combines nothing, and rounds no activation to FP8.
"""

from dataclasses import dataclass

import torch

from ....activations import Activation
from ....formats import PACKED
from ....formats.fp8_block import FP8
from ....formats.strips import GRANULE, STRIP
from ....routing import top_k_of
from ....weights import Rows, Weight, gate_and_up
from ... import Layer
from ...common.fp8 import as_bytes
from ...common.launch import launch
from ...common.numerics import wide_dtype
from ...common.padding import power_of_two
from ...common.pdl import chained
from ..formats import DECODERS
from ..inputs import readable
from ..operands import flat_matrix
from .active_experts import MOST_ROUTES, find_active
from .kernels import streamed_down, streamed_up


@dataclass(frozen=True)
class _LayerShape:
    """What the kernels are compiled for."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int
    activation: Activation
    gated: bool
    weigh_bias: bool


def suits(layer: Layer) -> bool:
    """Tiles catch up sooner where weights must be decoded, and alone have the rounding points that options promise."""
    experts, (tokens, hidden) = layer.experts, layer.x.shape
    return (
        tokens <= (2 if experts.down.format in PACKED else 4)
        and power_of_two(tokens) * power_of_two(top_k_of(layer.routing)) <= MOST_ROUTES
        and layer.precision != "high"
        and not layer.batch_invariant
        and layer.kept is None
        and experts.rounding is None
        and experts.weight_on != "input"
        and hidden % GRANULE == 0
        and experts.intermediate_size % GRANULE == 0
    )


def _expected_experts(layer: Layer) -> float:
    """How many of those held here the tokens choose, if they choose at random."""
    experts = layer.experts
    missed = max(1 - top_k_of(layer.routing) / experts.total_experts, 0)
    return experts.num_experts * (1 - missed ** int(layer.x.shape[0]))


def scratch_bytes(layer: Layer) -> int:
    routes = layer.x.shape[0] * top_k_of(layer.routing)
    return routes * 2 * layer.experts.intermediate_size + 2 * layer.x.numel() + 8 * 512


def forward(layer: Layer) -> None:
    experts, out, gpu, pdl = layer.experts, layer.out, layer.gpu, chained(layer.gpu)
    assert gpu is not None
    decoder = DECODERS[experts.down.format]
    codec = decoder.codec(experts.down, wide_dtype(layer))  # the backend declines projections whose codecs differ
    assert codec is not None
    functions = decoder.load_item, decoder.decode, decoder.row_factor, codec
    x, x_scale = readable(layer.x, layer.x_scale, layer.x.dtype if codec.takes_fp8 else wide_dtype(layer))
    dtype = torch.bfloat16 if codec.takes_fp8 else x.dtype
    active = find_active(layer.routing, experts, pdl)
    local, hidden, intermediate = experts.down.shape
    tokens, top_k = active.bins.shape
    between = x.new_empty((tokens * top_k, intermediate), dtype=dtype)
    factors = x.new_empty(tokens * top_k, dtype=torch.float32)
    gate, up = gate_and_up(experts)
    shape = _LayerShape(
        local, hidden, intermediate, top_k, experts.activation, gate is not None, experts.weight_on == "output"
    )

    # Programs that do not all fit at once end in a thin, slow wave. So the more there are, the smaller each is made.
    packed = experts.down.format in PACKED
    few = _expected_experts(layer) * intermediate / STRIP <= 2 * gpu.multiprocessors
    launch(
        streamed_up,
        min(local, tokens * top_k) * intermediate // STRIP,
        *(as_bytes(x), x.stride(0), x_scale, *((0, 0) if x_scale is None else x_scale.stride())),
        *(flat_matrix(gate or up), flat_matrix(up), active, between, factors, experts.activation_table, tokens),
        *(*functions, shape, pdl),
        num_warps=8 if few else 4,
        maxnreg=(96 if codec.lines > 4 or codec.split_scales else 80) if packed else 128,
        launch_pdl=pdl,
    )
    few = hidden // STRIP <= 2 * gpu.multiprocessors
    launch(
        streamed_down,
        hidden // STRIP,
        *(between, factors, flat_matrix(Rows(experts.down)), active, layer.addend, layer.status, out, out.stride()),
        *(tokens, *functions, shape, pdl),
        num_warps=16 if few else 8,
        maxnreg=64 if packed else 128,
        launch_pdl=pdl,
    )
