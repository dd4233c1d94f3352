"""Whether the inputs that an all-reduce takes to be the same on every rank really are.

On a CPU, and on a GPU until one call has passed, the hosts compare checksums and raise. After that they may not wait,
so the devices compare them, turn a wrong result into NaN, and count it where a later call's hosts will see it.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..dispatch.calls import LayerCall
from ..errors import bad_value
from ..routing import Gating
from .checksum import checksum, make_keys

_EXPECTED = "the same values on every rank, with exchange='all_reduce'"
_ADVICE = "For ranks that have tokens of their own, pass exchange='all_to_all'"


def token_inputs(call: LayerCall) -> dict[str, torch.Tensor]:
    """The tensors that a call reads besides its experts, by the caller's names."""
    routing = call.routing
    if isinstance(routing, Gating):
        named = routing._asdict()
    else:
        named = {"routing.expert_ids": routing.expert_ids, "routing.weights": routing.weights}
    named = {"x": call.x, "x_scale": call.x_scale, **named, "shared_scale": call.shared_scale}
    return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}


class ReplicaCheck:
    """One call's check: `report` goes to the other hosts, `judge` reads theirs, and `poison` takes the result."""

    def __init__(self, call: LayerCall, group: dist.ProcessGroup) -> None:
        device, tensors = call.x.device, token_inputs(call)
        history = _history_of(group, device)
        keys = make_keys(device) if history is None else history.keys
        self._group, self._history = group, history
        self._on_device: torch.Tensor | None = None
        on_host = None
        if history is not None and not (_runs_behind_host(device) and (history.has_passed or _is_capturing(device))):
            on_host = {name: checksum([tensor], keys).item() for name, tensor in tensors.items()}
        else:
            self._on_device = checksum(list(tensors.values()), keys)
        self.report = {"checksums": on_host, "mismatches": 0 if history is None else history.host_mismatches.item()}

    def judge(self, reports: list[dict[str, Any]]) -> None:
        """Raises on every rank or on none, however far each one's GPU has got."""
        history, checksums = self._history, [report["checksums"] for report in reports]
        if any(checksums) and not all(checksums):
            raise RuntimeError("a group's first call must be captured in a CUDA graph on all of its ranks, or on none")
        if history is None:
            return
        if (mismatches := max(report["mismatches"] for report in reports)) > history.reported:
            history.reported = mismatches
            got = f"different ones in an earlier call, whose result is NaN. {_ADVICE}"
            raise bad_value("x, its routing and their scales", _EXPECTED, got)
        if not any(checksums):
            return
        for name, expected in checksums[0].items():
            for rank, theirs in enumerate(checksums):
                if theirs[name] != expected:
                    raise bad_value(name, _EXPECTED, f"different ones on rank 0 and rank {rank}. {_ADVICE}")
        history.has_passed = True

    def poison(self, result: torch.Tensor) -> None:
        """Makes the result and its gradient NaN if the devices find that the inputs differ."""
        mine, history = self._on_device, self._history
        if mine is None:
            return
        everyone = mine.new_empty(self._group.size())
        dist.all_gather_into_tensor(everyone, mine, group=self._group)
        differ = (everyone != mine).any()
        if history is not None:
            history.host_mismatches.copy_(history.mismatches.add_(differ), non_blocking=True)
        # Autograd must save nothing here: activation checkpointing repeats the first call, which did not come this way.
        result.detach().masked_fill_(differ, torch.nan)
        if result.requires_grad:
            result.register_hook(lambda gradient: None if gradient is None else gradient.masked_fill(differ, torch.nan))


class _History:
    """Counts only grow, since a host may read one while its GPU, or a graph's replay, writes it."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # later calls may be outside it
            self.keys = make_keys(device)
            self.mismatches = torch.zeros((), dtype=torch.int64, device=device)
            self.host_mismatches = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.reported = 0
        self.has_passed = False


_histories: WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, _History]] = WeakKeyDictionary()


def _history_of(group: dist.ProcessGroup, device: torch.device) -> _History | None:
    """None if a graph captures the group's first call: what is made there has no values until a replay."""
    histories = _histories.setdefault(group, {})
    if device not in histories and not _is_capturing(device):
        histories[device] = _History(device)
    return histories.get(device)


def _runs_behind_host(device: torch.device) -> bool:
    return device.type != "cpu"


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
