"""Process groups, and a channel between their hosts that never involves the GPU."""

import json
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import bad_type, bad_value

Group = dist.ProcessGroup | DeviceMesh

_MESSAGE_BYTES = 2048
_channels: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()


def process_group(group: Group | None) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise bad_value("group", 'a mesh of one dimension, such as mesh["ep"]', f"one of {group.ndim}")
        return group.get_group()
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise bad_value("group", "a process group", "None, and init_process_group has not been called")
    if not isinstance(group, dist.ProcessGroup):
        raise bad_type("group", "a DeviceMesh or a ProcessGroup that this rank is in", repr(group))
    return group


def is_fake(group: dist.ProcessGroup) -> bool:
    """Whether this is torch's backend for dry runs, where one process stands for a job and collectives do nothing."""
    return any(backend.name() == "fake" for backend in _backends(group).values())


def gather_on_host(message: Any, group: dist.ProcessGroup) -> list[Any]:
    """Every rank's message, which is anything short that JSON can hold."""
    encoded = json.dumps(message).encode()
    assert len(encoded) <= _MESSAGE_BYTES
    mine = torch.frombuffer(bytearray(encoded.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
    everyone = mine.new_empty(group.size(), _MESSAGE_BYTES)
    backends = _backends(group)
    if not backends or "cpu" in backends:
        dist.all_gather(list(everyone), mine, group=group)
    else:
        timeout = next(iter(backends.values())).options._timeout  # read each time, as `set_timeout` changes it
        _side_channel(group, timeout).allgather(list(everyone), mine, timeout).wait()
    return [json.loads(row.tobytes()) for row in everyone.numpy()]


def _backends(group: dist.ProcessGroup) -> dict[str, Any]:
    """By type of device. A group that is written in Python has none, and takes any tensor."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def _side_channel(group: dist.ProcessGroup, timeout: timedelta) -> Any:
    # Built on the group's own store, because `new_group` would need the ranks outside it to call as well.
    if group not in _channels:
        store = dist.PrefixStore("turnout", group.get_group_store())
        _channels[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    return _channels[group]
