"""What both exchanges have in common: the checks, the agreement between ranks, and the shared expert."""

from dataclasses import replace
from typing import Any

import torch

from ..device import gpu_of
from ..dispatch import autocast, checks, execute
from ..dispatch.calls import LayerCall, result_buffer, result_dtype
from ..dispatch.selection import choose
from ..dryrun.meta import resized
from ..errors import bad_value, check_choice, check_type
from ..functional import run_layer
from ..routing import Routing
from . import all_reduce, all_to_all
from .agreement import agree, report_failure
from .groups import Group, is_fake, process_group
from .replicas import ReplicaCheck


def run(arguments: dict[str, Any], group: Group | None, exchange: str, check: bool) -> torch.Tensor:
    """Where the hosts talk, `torch.compile` is kept out of the whole call: it cannot resume in the middle of one."""
    return (_run_untraced if check else _run)(arguments, group, exchange, check)


def _run(arguments: dict[str, Any], group: Group | None, exchange: str, check: bool) -> torch.Tensor:
    group = process_group(group)
    try:
        check_type("check", check, bool)
        call = _checked(arguments, exchange, check, group.size())
        routed = _routed_only(call)
        # Started before the hosts talk, so that the GPU has work in the meantime.
        part = all_reduce.own_part(routed, group) if exchange == "all_reduce" else None
        shared = _shared(call)
        has_replicas = check and part is not None and not (call.x.is_meta or is_fake(group))
        replicas = ReplicaCheck(call, group) if has_replicas else None
    except Exception as error:
        if check:
            report_failure(error, group)
        raise
    runs = agree(call, exchange, replicas, group) if check else []
    total = all_to_all.routed_sum(routed, runs, group) if part is None else all_reduce.add_parts(part, group)
    if shared is not None:
        total = total + shared
    if replicas is not None:
        replicas.poison(total)
    return total.to(result_dtype(call)) if call.out is None else call.out.copy_(total)


_run_untraced = torch.compiler.disable(_run)


def _checked(arguments: dict[str, Any], exchange: str, check: bool, ranks: int) -> LayerCall:
    check_choice("exchange", exchange, ("all_reduce", "all_to_all"))
    for name in arguments:
        if name not in LayerCall._fields:
            raise TypeError(f"{name}: no such option")
    call = LayerCall(**arguments)
    if autocast.is_on():
        call = autocast.layer(call)
    checks.check_layer(call)
    if (call.out is not None or call.status is not None) and not torch.compiler.is_compiling():
        checks.check_overlap(call)
    placement = call.experts.placement
    if placement is None and ranks > 1:
        raise bad_value("experts", "this rank's share, as `shard` gives it", "a whole layer, with no placement")
    if exchange == "all_reduce":
        if call.batch_invariant:
            raise NotImplementedError("batch_invariant needs exchange='all_to_all': an all-reduce adds in any order")
        return call
    check_choice("check (with all_to_all)", check, (True,))
    if placement is not None and placement.map is not None:
        raise bad_value("experts.placement", "a run of experts, for all_to_all", "a map")
    _check_runnable(_routed_only(call))
    return call


def _check_runnable(call: LayerCall) -> None:
    """Once the tokens have moved, only the ranks that got some would raise, and the others would wait for them."""
    probe = resized(call, execute.CHUNK_STEP)
    work = execute.routed_layer(probe, result_buffer(probe), gpu_of(call.x.device))
    choose(work, call.backend)
    execute.chunks(probe, work)


def _routed_only(call: LayerCall) -> LayerCall:
    """Its result is what travels between ranks, in fp32 where the call asks for sums that are exact."""
    experts = call.experts
    dtype = torch.float32 if call.precision == "high" or experts.rounding is not None else result_dtype(call)
    experts = experts if experts.shared is None else replace(experts, shared=None)
    return call._replace(experts=experts, shared_scale=None, out=None, out_dtype=dtype)


def _shared(call: LayerCall) -> torch.Tensor | None:
    if call.experts.shared is None:
        return None
    ids = torch.zeros(len(call.x), 1, dtype=torch.int32, device=call.x.device)
    weights = torch.ones_like(ids, dtype=torch.float32) if call.shared_scale is None else call.shared_scale[:, None]
    alone = call._replace(routing=Routing(ids, weights), experts=call.experts.shared, shared_scale=None, status=None)
    dtype = execute.addend_dtype(call.experts)
    return run_layer(alone._replace(out=None, out_dtype=dtype, backend=execute.shared_backend(call.backend)))
