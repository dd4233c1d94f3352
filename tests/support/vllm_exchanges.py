"""The three forms in which vLLM's all-to-all backends hand over rows, on one rank. Rows that are not real hold NaN."""

from contextlib import contextmanager
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.oracle import base
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular


class Padded(MoEPrepareAndFinalizeNoDPEPModular):
    """Like DeepEP v2, whose own class needs its library: ids are int64, and every other row is padding."""

    activation_format = FusedMoEActivationFormat.PaddedStandard

    def prepare(self, x, weights, ids, *args, **options):
        def spread(rows, filler):
            return torch.stack((rows, torch.full_like(rows, filler)), 1).flatten(0, 1)

        x, *others, _, _ = super().prepare(x, weights, ids, *args, **options)
        return spread(x, torch.nan), *others, spread(ids.long(), -1), spread(weights, torch.nan)

    def finalize(self, output, results, *args):
        super().finalize(output, results[::2], *args)


class Batched(BatchedPrepareAndFinalize):
    def prepare(self, *args, **options):
        rows, scales, counts, *others = super().prepare(*args, **options)
        for expert, count in zip(rows, counts.expert_num_tokens, strict=True):
            expert[count:] = torch.nan
        return rows, scales, counts, *others


@contextmanager
def exchanging(format, experts):
    """Layers that are loaded inside get their rows in that format."""
    exchange = {
        "Standard": MoEPrepareAndFinalizeNoDPEPModular(),
        "PaddedStandard": Padded(),
        "BatchedExperts": Batched(max_num_tokens=16, num_local_experts=experts, num_dispatchers=1, rank=0),
    }[format]
    with (
        mock.patch.object(FusedMoEConfig, "activation_format", FusedMoEActivationFormat[format]),
        mock.patch.object(base, "maybe_make_prepare_finalize", return_value=exchange),
    ):
        yield
