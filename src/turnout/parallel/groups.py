"""Process groups, and a channel between their hosts that never involves the GPU."""

import json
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


def gather_on_host(message: Any, group: dist.ProcessGroup) -> list[Any]:
    """Every rank's message, which is anything short that JSON can hold."""
    encoded = json.dumps(message).encode()
    assert len(encoded) <= _MESSAGE_BYTES
    mine = torch.frombuffer(bytearray(encoded.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
    everyone = mine.new_empty(group.size(), _MESSAGE_BYTES)
    _channel(group).allgather([list(everyone)], [mine]).wait()
    return [json.loads(row.tobytes()) for row in everyone.numpy()]


def _channel(group: dist.ProcessGroup) -> Any:
    # Built on the group's own store, because `new_group` would need the ranks outside it to call as well.
    if group not in _channels:
        store = dist.PrefixStore("turnout", group.get_group_store())
        _channels[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), dist.default_pg_timeout)
    return _channels[group]
