"""Adds up each token's per-route outputs, in fp32 and in a fixed order."""

import torch
import triton
import triton.language as tl

from ...device import Gpu
from ...routing import Routing, top_k_of
from ...schedule import INVALID, Plan
from .. import Layer
from .launch import launch
from .pdl import await_previous, chained, release_next
from .strided import Strided, address, strided

_INVALID = tl.constexpr(INVALID)
_COLUMNS = 1024
_MOST_IN_FLIGHT = 12


@triton.jit(do_not_specialize=["weights", "ids", "token_stride", "slot_stride", "status"])
def combine_routes(
    parts: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor | None,
    ids: tl.tensor | None,
    token_stride: tl.tensor,
    slot_stride: tl.tensor,
    addend: tl.tensor | None,
    status: tl.tensor | None,
    out: tl.tensor,
    out_strides: tl.tuple,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    SORTED: tl.constexpr,
    PDL: tl.constexpr,
    shared: tl.tensor | None,
    shared_scale: Strided | None,
) -> None:
    """Adds in slot order, or by ascending id if `ids` is given. The strides are those of `weights` or of `ids`."""
    PER_ROW: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    release_next(PDL)
    token = (tl.program_id(0) // PER_ROW).to(tl.int64)
    column = tl.program_id(0) % PER_ROW * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < HIDDEN
    rows += token * TOP_K

    # Only `parts` and `shared` come from the GEMMs. They release this kernel only once all else is ready.
    if shared_scale is not None:
        scale = tl.load(address(shared_scale, token, token)).to(tl.float32)
    if addend is not None:
        last = tl.load(addend + token * HIDDEN + column, inside, 0.0)
    if ids is not None:
        keys = _sort_keys(ids + token * token_stride, slot_stride, TOP_K)
    key = -1
    total = tl.zeros([COLUMNS], tl.float32)
    invalid = False
    for first in range(0, TOP_K, IN_FLIGHT):
        found: tl.tuple = ()
        factors: tl.tuple = ()
        loaded: tl.tuple = ()
        for i in tl.static_range(IN_FLIGHT):
            slot = first + i
            exists = slot < TOP_K
            if ids is not None:
                key = tl.min(tl.where(keys > key, keys, 2**31 - 1))
                slot = key % keys.numel
            row = tl.load(rows + slot, exists, -1)
            found += (row if SORTED else tl.where(row < 0, row, token * TOP_K + slot),)
            if weights is not None:
                factors += (
                    tl.load(weights + token * token_stride + tl.cast(slot, tl.int64) * slot_stride, exists, 0.0),
                )
        await_previous(PDL)
        for i in tl.static_range(IN_FLIGHT):  # rows that have been read must not push the others out of L2
            at = parts + found[i].to(tl.int64) * HIDDEN + column
            loaded += (tl.load(at, inside & (found[i] >= 0), 0.0, eviction_policy="evict_first"),)
        for i in tl.static_range(IN_FLIGHT):
            if weights is not None:
                total += loaded[i].to(tl.float32) * tl.where(found[i] >= 0, factors[i].to(tl.float32), 0.0)
            elif ids is not None:
                total += loaded[i].to(tl.bfloat16).to(tl.float32)
            else:
                total += loaded[i].to(tl.float32)
            invalid |= found[i] == _INVALID

    if shared is not None:
        last = tl.load(shared + token * HIDDEN + column, inside, 0.0).to(tl.float32)
        if shared_scale is not None:
            last *= scale
        if ids is not None:
            last = last.to(tl.bfloat16)
    if addend is not None or shared is not None:
        total += last.to(tl.float32)
    if status is not None:
        tl.store(status, 1, invalid)
        total = tl.where(invalid, float("nan"), total)
    tl.store(out + token * out_strides[0] + column.to(tl.int64) * out_strides[1], total, inside)


@triton.jit
def _sort_keys(ids: tl.tensor, stride: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Distinct keys that order a token's slots by id, then by slot. An invalid id adds nothing, so goes anywhere."""
    SLOTS: tl.constexpr = triton.next_power_of_2(TOP_K)
    slot = tl.arange(0, SLOTS)
    expert = tl.load(ids + slot.to(tl.int64) * stride, slot < TOP_K, 0).to(tl.int32) & 0xFFFF
    return tl.where(slot < TOP_K, expert * SLOTS + slot, 2**31 - 1)


def needs_combine(layer: Layer) -> bool:
    """If not, a token's one route is its whole output, and the down GEMM can write that."""
    adds = top_k_of(layer.routing) > 1 or layer.experts.shared is not None or layer.addend is not None
    return adds or layer.experts.rounding is not None or not layer.out.is_contiguous()


def combine(
    parts: torch.Tensor,
    plan: Plan,
    routing: Routing,
    layer: Layer,
    is_sorted: bool = True,
    shared: torch.Tensor | None = None,
) -> None:
    """Writes `layer.out` from `parts`, which is contiguous [T * K, H] and in the plan's sorted order.

    `shared`, contiguous [T, H], is what the shared expert's down projection gave, if the layer `runs_shared`.
    """
    weights = routing.weights if layer.experts.weight_on == "output" else None
    ids = routing.expert_ids if layer.experts.rounding == "deepseek_v4" else None
    strides = (routing.weights if ids is None else ids).stride()
    extras, own, scale = (weights, ids, *strides, layer.addend, layer.status), layer.experts.shared, layer.shared_scale
    scales = None if own is None or scale is None or own.weight_on != "output" else strided(scale)
    _launch(parts, plan, extras, layer.out, is_sorted, layer.gpu, (shared, scales))


def combine_in_route_order(parts: torch.Tensor, plan: Plan, routing: Routing, layer: Layer) -> None:
    combine(parts, plan, routing, layer, is_sorted=False)


def sum_by_token(parts: torch.Tensor, plan: Plan, out: torch.Tensor, gpu: Gpu | None) -> None:
    _launch(parts, plan, (None, None, 0, 0, None, None), out, False, gpu)


def _launch(
    parts: torch.Tensor,
    plan: Plan,
    extras: tuple[object, ...],
    out: torch.Tensor,
    is_sorted: bool,
    gpu: Gpu | None,
    shared: tuple[object, object] = (None, None),
) -> None:
    (tokens, hidden), top_k, pdl = out.shape, plan.rows.shape[1], chained(gpu)
    rounds = -(-top_k // _MOST_IN_FLIGHT)
    launch(
        combine_routes,
        tokens * -(-hidden // _COLUMNS),
        *(parts, plan.rows, *extras, out, out.stride()),
        *(hidden, top_k, -(-top_k // rounds), _COLUMNS, is_sorted, pdl, *shared),
        num_warps=4,
        maxnreg=128,  # a stated budget stops ptxas from saving registers by starting the sum between the loads
        launch_pdl=pdl,
    )
