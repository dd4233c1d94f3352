"""Calling the experts, with every batch size's kernels compiled at the first call, so that no request waits."""

from logging import Logger
from typing import Any

import torch

from ...device import gpu_of
from ...dispatch.selection import GLUON, best_present
from ...dryrun.explain import explain
from ...dryrun.warmup import warmup
from ...functional import apply_experts
from ...routing import Routing
from ...weights import Experts, Placement
from .parameters import ExpertParameters

_warmed_up: set[object] = set()


class LayerRunner:
    def __init__(self, parameters: ExpertParameters, logger: Logger, *, batch_invariant: bool) -> None:
        self._parameters, self._logger, self._batch_invariant = parameters, logger, batch_invariant
        self._is_warm = False

    def __call__(
        self,
        x: torch.Tensor,
        routing: Routing,
        *,
        max_tokens: int,
        expert_map: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The result has the weights' hidden size, which an engine may have padded."""
        experts: Any = self._parameters.unchecked(None if expert_map is None else Placement(map=expert_map))
        if (padding := self._parameters.hidden_size - x.shape[1]) > 0:
            x = torch.nn.functional.pad(x, (0, padding))
        options: dict[str, Any] = {"out": out, "batch_invariant": self._batch_invariant}
        if not self._is_warm and not torch.compiler.is_compiling() and len(x):
            self._warm_up(x, routing, experts.build(), max_tokens, options)
            self._is_warm = True
        return apply_experts(x, routing, experts, **options)

    def _warm_up(
        self, x: torch.Tensor, routing: Routing, experts: Experts, max_tokens: int, options: dict[str, Any]
    ) -> None:
        """Once for all layers of one kind."""
        sizes = experts.down.shape, experts.total_experts, routing.expert_ids.shape[1], max_tokens
        kind = self._parameters.recipe, sizes, x.dtype, len(experts.tensors())
        if kind in _warmed_up:
            return
        warmup(apply_experts, x, routing, experts, max_tokens=max_tokens, progress=False, **options)
        if (best := best_present(gpu_of(x.device))) in GLUON:
            few = Routing(routing.expert_ids[:1], routing.weights[:1])  # many may be left to FP8 tensor cores
            if reason := explain(x[:1], few, experts).declined.get(best):
                self._logger.warning("Layers of %s miss Turnout's fastest kernels: %s", sizes[0], reason)
        _warmed_up.add(kind)
