"""The `routing` function of OpenAI's triton_kernels. Its results can be passed to that package's `matmul_ogs`."""

from typing import Any

import torch

from ...device import gpu_of
from ...errors import bad_value, check_int, check_tensor
from ...routing import MAX_EXPERTS
from ...tracing import is_observed, refuse_jit_trace
from . import plain
from .records import TILE_SIZES, ExptData, GatherIndx, Request, RoutingData, ScatterIndx, Tables

__all__ = ["ExptData", "GatherIndx", "RoutingData", "ScatterIndx", "routing"]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int16, torch.int32, torch.uint32, torch.int64)
_MAX_PER_EXPERT = 2**19  # an entry of block_pid_map has 15 bits for the number of a tile of 16


def routing(
    logits: torch.Tensor,
    n_expts_act: int,
    sm_first: bool = False,
    expt_indx: torch.Tensor | None = None,
    simulated_ep: int = 1,
    n_rows: int | torch.Tensor | None = None,
) -> tuple[RoutingData, GatherIndx, ScatterIndx]:
    """Picks each token's experts, in ascending id, and sorts the routes by expert. Ties go to the lower id.

    Args:
        logits: [T, E]. `gate_scal` is differentiable with respect to them.
        n_expts_act: K, the experts per token.
        sm_first: take the softmax over all experts and do not renormalise, instead of over the K picks.
        expt_indx: [T, K], the picks if they are given. Their order is kept, and an id out of range is dropped.
        simulated_ep: keep only the experts below E / simulated_ep, without renormalising. Has no gradient.
        n_rows: an int, or one integer on the device. Rows from it on are padding, and their routes are dropped.
    """
    refuse_jit_trace()
    request = _check(logits, n_expts_act, sm_first, expt_indx, simulated_ep, n_rows)
    if logits.requires_grad and torch.is_grad_enabled():
        tables = Tables(*_Differentiable.apply(logits, request))
    else:
        tables = _tabulate(logits, request)
    tile_offsets = dict(zip(TILE_SIZES, tables.tile_offsets.unbind(), strict=True))
    tile_map = dict(zip(TILE_SIZES, tables.tile_map.unbind(), strict=True))
    where = ExptData(tables.totals, tables.offsets, tile_offsets, tile_map)
    data = RoutingData(tables.sorted_weights, tables.totals, request.kept_experts, n_expts_act, where)
    return data, GatherIndx(tables.routes, tables.rows), ScatterIndx(tables.rows, tables.routes)


def _check(
    logits: torch.Tensor,
    top_k: int,
    softmax_first: bool,
    given_ids: torch.Tensor | None,
    shards: int,
    live_rows: int | torch.Tensor | None,
) -> Request:
    check_tensor("logits", logits, ("T", "E"), _FLOATS)
    tokens, experts = logits.shape
    if not 1 <= experts <= MAX_EXPERTS:
        raise bad_value("logits", f"1 to {MAX_EXPERTS} experts", experts)
    check_int("n_expts_act", top_k, 1, experts)
    most = _MAX_PER_EXPERT // (1 if given_ids is None else top_k)  # given ids may all name one expert
    if tokens > most:
        raise bad_value("logits", f"at most {most} rows", tokens)
    if given_ids is not None:
        check_tensor("expt_indx", given_ids, (tokens, top_k), _INTEGERS, logits.device)
    check_int("simulated_ep", shards, 1)
    if experts % shards:
        raise bad_value("simulated_ep", f"a divisor of the {experts} experts", shards)
    if isinstance(live_rows, torch.Tensor):
        check_tensor("n_rows", live_rows, (1,) if live_rows.ndim else (), (torch.int32, torch.int64), logits.device)
    elif live_rows is not None:
        check_int("n_rows", live_rows, 0, tokens)
    return Request(top_k, bool(softmax_first), given_ids, experts // shards, live_rows)


def _tabulate(logits: torch.Tensor, request: Request) -> Tables:
    gpu = gpu_of(logits.device)
    tensors = [each for each in (logits, *request) if isinstance(each, torch.Tensor)]
    if gpu is None or logits.shape[0] == 0 or is_observed(tensors):
        return plain.tabulate(logits, request)
    from ...backends.common.replay import replay
    from . import kernels

    with torch.cuda.device(logits.device.index):
        return replay(kernels.tabulate, logits, request, gpu)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, request: Request) -> tuple[torch.Tensor, ...]:
        tables = _tabulate(logits, request)
        ctx.save_for_backward(logits, tables.ids, tables.rows)
        ctx.softmax_first, ctx.pruned = request.softmax_first, request.kept_experts < logits.shape[1]
        ctx.set_materialize_grads(False)
        return tuple(tables)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if ctx.pruned:
            raise NotImplementedError("simulated_ep: there is no gradient unless it is 1")
        if gradients[0] is None:
            return None, None
        logits, ids, rows = ctx.saved_tensors
        pull_back = torch.func.vjp(lambda values: plain.weigh(values, ids, ctx.softmax_first), logits)[1]
        return pull_back(gradients[0][rows].view(ids.shape).float())[0], None
