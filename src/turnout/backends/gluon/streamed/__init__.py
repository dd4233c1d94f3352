"""The path for a few tokens, where tiles would leave most multiprocessors idle.

It sorts nothing, combines nothing, and rounds no activation to FP8.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ....activations import Activation
from ....formats.strips import GRANULE, STRIP
from ....routing import top_k_of
from ....weights import Rows, Weight, gate_and_up
from ... import Layer
from ...common.fp8 import as_bytes
from ...common.launch import launch
from ...common.numerics import wide_dtype
from ...common.padding import power_of_two
from ...common.pdl import chained
from ...common.strided import strided
from ..formats import DECODERS, codec_of
from ..fragments import ITEM_K
from ..inputs import readable
from ..numerics import unscaled_intermediate
from ..operands import Codec, FlatMatrix, flat_matrix
from .active_experts import MOST_ROUTES, find_active
from .kernels import streamed_down, streamed_up
from .mainloop import TOKENS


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
    run: int  # blocks of inputs that a warp of the second kernel takes in a turn

    @property
    def runs(self) -> int:
        return -(-self.intermediate // (self.run * ITEM_K.value))


class _Arguments(NamedTuple):
    """Those of the routed experts, or of the shared one."""

    gate: FlatMatrix | None
    up: FlatMatrix | None
    down: FlatMatrix | None
    between: torch.Tensor | None
    table: torch.Tensor | None
    constants: tuple[Any, ...]  # the decoder's three functions, its codec and the shape


_NO_ARGUMENTS = _Arguments(None, None, None, None, None, (None,) * 5)


def takes(layer: Layer) -> bool:
    """Only tiles have the rounding points that options promise."""
    experts, (tokens, hidden) = layer.experts, layer.x.shape
    return (
        tokens <= TOKENS.value
        and power_of_two(tokens) * power_of_two(top_k_of(layer.routing)) <= MOST_ROUTES
        and layer.precision != "high"
        and not layer.batch_invariant
        and layer.kept is None
        and experts.rounding is None
        and experts.weight_on != "input"
        and hidden % GRANULE == 0
        and experts.intermediate_size % GRANULE == 0
    )


def expected_experts(layer: Layer, tokens: int) -> float:
    """How many of those held here the tokens choose, if they choose at random."""
    experts = layer.experts
    missed = max(1 - top_k_of(layer.routing) / experts.total_experts, 0)
    return experts.num_experts * (1 - missed**tokens)


def takes_shared(layer: Layer) -> str | None:
    """In any format: it has programs of its own in the first kernel, and a loop of its own in the second."""
    shared = layer.shared_alone()
    fits = (
        shared.experts.rounding is None
        and (shared.experts.weight_on != "input" or layer.shared_scale is None)
        and shared.experts.intermediate_size % GRANULE == 0
        and _input_dtype(shared) == _input_dtype(layer)
    )
    return "inside" if fits else None


def scratch_bytes(layer: Layer) -> int:
    values = top_k_of(layer.routing) * layer.experts.intermediate_size
    if layer.runs_shared:
        values += layer.shared_alone().experts.intermediate_size
    return layer.x.shape[0] * 2 * values + 2 * layer.x.numel() + (8 + layer.runs_shared) * 512


def forward(layer: Layer) -> None:
    experts, out, gpu, pdl = layer.experts, layer.out, layer.gpu, chained(layer.gpu)
    assert gpu is not None
    x, x_scale = readable(layer.x, layer.x_scale, _input_dtype(layer))
    active = find_active(layer.routing, experts, pdl)
    local, hidden, intermediate = experts.down.shape
    tokens, top_k = active.bins.shape
    routed, factors = _arguments(layer, x, top_k), x.new_empty(tokens * top_k, dtype=torch.float32)
    shared, shared_strips, sets = _NO_ARGUMENTS, 0, [layer]
    if layer.runs_shared:
        sets.append(layer.shared_alone())
        shared, shared_strips = _arguments(sets[1], x, 1), sets[1].experts.intermediate_size // STRIP
    scale = None if layer.shared_scale is None else strided(layer.shared_scale)

    # Programs that do not all fit at once end in a thin, slow wave. So the more there are, the smaller each is made.
    few = expected_experts(layer, int(tokens)) * intermediate / STRIP + shared_strips <= 2 * gpu.multiprocessors
    launch(
        streamed_up,
        shared_strips + min(local, tokens * top_k) * intermediate // STRIP + 1,
        *(as_bytes(x), x.stride(0), x_scale, *((0, 0) if x_scale is None else x_scale.stride())),
        *(routed.gate, routed.up, active, routed.between, factors, routed.table, tokens, *routed.constants, pdl),
        *(shared.gate, shared.up, shared.between, shared.table, *shared.constants),
        num_warps=8 if few else 4,
        maxnreg=max(_up_registers(_codec(each)) for each in sets),
        launch_pdl=pdl,
    )
    launch(
        streamed_down,
        hidden // STRIP,
        *(routed.between, factors, routed.down, active, layer.addend, layer.status, out, out.stride()),
        *(tokens, *routed.constants, pdl),
        *(shared.between, scale, shared.down, *shared.constants),
        num_warps=_down_warps(layer),
        maxnreg=128,
        launch_pdl=pdl,
    )


def _down_run(layer: Layer) -> int:
    """One block of 4-bit weights a turn leaves too few bytes in flight. A third pays on 8 warps, unless it pads."""
    if not (lines := _codec(layer).lines):
        return 1
    blocks = -(-layer.experts.intermediate_size // ITEM_K.value)
    has_room = down_programs_each(layer) == 2 and lines <= 2  # more scales would spill
    return 3 if has_room and -blocks % 3 <= -blocks % 2 else 2


def _down_warps(layer: Layer) -> int:
    """A multiprocessor has registers for 16, which its programs share."""
    blocks = down_programs_each(layer) * _down_run(layer)
    return 16 if blocks <= 2 else 8 if blocks <= 6 else 4


def down_programs_each(layer: Layer) -> int:
    """The most programs of the second kernel that a multiprocessor gets."""
    assert layer.gpu is not None
    return -(-layer.experts.hidden_size // (STRIP * layer.gpu.multiprocessors))


def _codec(layer: Layer) -> Codec:
    """The backend declines projections whose codecs differ."""
    return codec_of(layer.experts.down, wide_dtype(layer))


def _input_dtype(layer: Layer) -> torch.dtype:
    return layer.x.dtype if _codec(layer).takes_fp8 else wide_dtype(layer)


def _up_registers(codec: Codec) -> int:
    if not codec.lines:
        return 128
    return 96 if codec.lines > 4 or codec.split_scales else 80


def _arguments(layer: Layer, x: torch.Tensor, top_k: int) -> _Arguments:
    experts, codec, decoder = layer.experts, _codec(layer), DECODERS[layer.experts.down.format]
    gate, up = gate_and_up(experts)
    form = experts.activation, gate is not None, experts.weight_on == "output"
    shape = _LayerShape(*experts.down.shape, top_k, *form, _down_run(layer))
    return _Arguments(
        flat_matrix(gate or up),
        flat_matrix(up),
        flat_matrix(Rows(experts.down)),
        x.new_empty((x.shape[0] * top_k, shape.intermediate), dtype=unscaled_intermediate(layer)),
        experts.activation_table,
        (decoder.load_item, decoder.decode, decoder.row_factor, codec, shape),
    )
