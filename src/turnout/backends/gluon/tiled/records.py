"""What a tiled kernel is given.

A tile is two halves of weight rows ("low" and "high") times some of one expert's sorted rows. A gated projection has
gate rows in the low half and their up rows in the high one; otherwise the halves follow each other.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ....activations import Activation
from ..operands import FlatMatrix

CHUNK = gl.constexpr(32)  # sorted rows are dealt out to tiles, copied and finished in runs of this many


@gluon.constexpr_function
def count(kind: gl.tuple_type) -> int:
    """A tuple's length, from its type. In a kernel `len` fails on records that hold None, and so does assignment."""
    return len(kind.types)


@dataclass(frozen=True)
class Fusion:
    """What a GEMM does around its product."""

    terms_in: int = 1  # FP8 terms for each value
    terms_out: int = 1
    activation: Activation | None = None
    gated: bool = False
    weight_at: str | None = None  # the route's weight multiplies the "product", before the bias, or the "result"
    round_to_bf16: bool = False  # on both sides of the activation, as DeepSeek-V4 does
    gather: bool = False  # inputs are in token or route order, not sorted
    scatter: bool = False  # outputs are in route order
    transposed: bool = False  # the GEMM's inputs are a quantised weight's outputs; nothing follows the product
    back_through: Activation | None = None  # the product is the gradient of its result; see `Backward`
    ranks: tuple[int, ...] = ()  # of the GEMM's lora; multiples of 16
    with_shared: bool = False  # the queue has the shared expert's tiles too


class LoraTerm(NamedTuple):
    """A narrow product that is added to a GEMM's."""

    rows: Any  # contiguous [routes, rank]
    data: Any
    expert_stride: Any
    rank_stride: Any
    column_stride: Any


class Backward(NamedTuple):
    """For a GEMM that goes `back_through` an activation. Its `out` gets that activation's result, made again."""

    gate: Any  # like `up`, a row for each route
    up: Any
    stride: Any
    of_gate: Any  # the gradients, which are written
    of_up: Any
    of_stride: Any
    shares: Any  # contiguous fp32 [any, routes], whose columns add up to the route weights' gradient


class Gemm(NamedTuple):
    """One grouped GEMM."""

    x: Any  # [rows, terms_in * inputs]
    x_stride: Any
    x_scale: Any  # for each 128 inputs
    x_factor: Any  # for each whole row
    low: FlatMatrix
    high: FlatMatrix
    inputs: Any
    outputs: Any  # after the gate
    out: Any  # contiguous [rows, terms_out * outputs]
    out_scale: Any  # given if the outputs are to be quantised
    fusion: Any
    table: Any = None  # `Experts.activation_table`
    lora: Any = None
    kept: Any = None  # `Layer.kept`
    backward: Any = None


class Worklist(NamedTuple):
    bounds: Any  # the sorted row at which each expert ends, after `lead` other entries; None if one has them all
    routes: Any
    weights: Any  # contiguous, in route order
    counters: Any  # zeros: the next ticket, then each expert's finished tiles of the first GEMM
    lead: Any = None
    experts: Any = None
    rows: Any = None  # no bound may lie beyond
    per_input_row: Any = None  # routes that share a gathered row


class WorkTile(NamedTuple):
    gemm: Any
    expert: Any
    column: Any  # the first output
    first_row: Any
    rows: Any
    siblings: Any  # the tiles that share this expert's rows out, this one among them


@gluon.jit
def is_shared(tile: WorkTile, work: Worklist) -> gl.tensor:
    """The shared expert is numbered after the others. Its rows are the tokens in order, in tensors of its own."""
    return tile.expert == work.experts


@gluon.jit
def column_tiles(gemm: Gemm, HALF: gl.constexpr) -> gl.tensor:
    return gl.cdiv(gemm.outputs, HALF if gemm.fusion.gated else 2 * HALF)
