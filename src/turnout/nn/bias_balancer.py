"""Balancing without a loss, as DeepSeek-V3 does it: the choice bias moves against each expert's load."""

import math
import zlib

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import bad_value, check_type
from .lora import plain_path
from .moe import MoE


class BiasBalancer:
    """Updates the choice bias of every `MoE` in `model`. Build it and step it where you do the optimiser.

    A token counts when the backward pass reaches it, if its layer was in training mode and its router not frozen.

    Args:
        rate: how far a bias moves in a step. It is an attribute, which you may change between steps.
        group: the ranks that hold these layers: a process group, or a `DeviceMesh` of one dimension. By default, all.
    """

    def __init__(
        self, model: torch.nn.Module, rate: float = 1e-3, *, group: dist.ProcessGroup | DeviceMesh | None = None
    ) -> None:
        from ..parallel.groups import process_group  # that package imports torch.compile, and so Triton

        check_type("model", model, torch.nn.Module)
        if not isinstance(rate, int | float) or not 0 <= rate < math.inf:
            raise bad_value("rate", "a finite number, at least 0", repr(rate))
        self.rate, self._group = rate, None if group is None else process_group(group)
        self._layers = {plain_path(path): each for path, each in model.named_modules() if _chooses_by_bias(each)}
        if not self._layers:
            raise bad_value("model", "one with a MoE that has a choice bias", f"a {type(model).__name__} with none")
        if any(_bias_of(layer).is_meta for layer in self._layers.values()):
            raise bad_value("model", "one that is in memory, as after to_empty", "one on the meta device")
        for layer in self._layers.values():
            layer.tally = torch.zeros_like(_bias_of(layer), dtype=torch.float64, requires_grad=True)
        self._ranks_agree = False

    @torch.no_grad()
    def step(self) -> dict[str, torch.Tensor]:
        """Raises the bias of experts under the mean load by `rate`, and lowers that of those over it.

        Every rank must call it. It returns the loads, by the layers' names: int64 [E], all ranks' routes since the
        last step.
        """
        own = [_take_counts(layer) for layer in self._layers.values()]
        total = torch.cat([counts.to(own[0].device) for counts in own])
        if dist.is_available() and dist.is_initialized():
            self._check_ranks(total.device)
            dist.all_reduce(total, group=self._group)
        loads = total.split([len(counts) for counts in own])
        for bias, load in zip(map(_bias_of, self._layers.values()), loads, strict=True):
            bias.add_((load.sum() - len(load) * load).sign().to(bias), alpha=self.rate)
        return dict(zip(self._layers, loads, strict=True))

    def _check_ranks(self, device: torch.device) -> None:
        """Or the counts of different layers would be added. It waits for the device, and so is done only once."""
        if self._ranks_agree:
            return
        own = zlib.crc32(repr([(path, len(_bias_of(layer))) for path, layer in self._layers.items()]).encode())
        extremes = torch.tensor([own, -own], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        if extremes.tolist() != [own, -own]:
            expected = "ranks that hold the same layers, such as those of one pipeline stage"
            raise bad_value("group", expected, f"some with other layers than {', '.join(map(repr, self._layers))}")
        self._ranks_agree = True


def _chooses_by_bias(module: torch.nn.Module) -> bool:
    return isinstance(module, MoE) and module.gate.choice_bias() is not None and module.gate.tid2eid is None


def _bias_of(layer: MoE) -> torch.Tensor:
    bias = layer.gate.choice_bias()
    assert bias is not None
    return bias


def _take_counts(layer: MoE) -> torch.Tensor:
    assert layer.tally is not None
    if layer.tally.grad is None:
        return torch.zeros_like(layer.tally, dtype=torch.int64)
    counts = layer.tally.grad.long()
    layer.tally.grad.zero_()
    return counts
